#include "runtime/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "base/errors.h"
#include "base/format.h"
#include "runtime/topology.h"

namespace skv {
namespace {

constexpr int64_t kHugePage = 2 << 20;
// From here on, one part-filled huge page wastes at most a sixteenth of the arena.
constexpr int64_t kAlwaysHuge = 16 * kHugePage;

void use_huge_pages(uint8_t* data, int64_t begin, int64_t end) {
  begin = round_up(begin, kHugePage);
  end = end / kHugePage * kHugePage;
  if (begin < end) madvise(data + begin, end - begin, MADV_HUGEPAGE);  // advice only: failure changes no result
}

}  // namespace

Arena::Arena(int64_t bytes, bool huge_pages) : size_(round_up(bytes, kHugePage)) {
  void* mapping =
      mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) {
    fail<MemoryError>("could not reserve ", size_ >> 20,
                      " MiB of address space for a layer of the cache; lower max_seq_len or max_block_num");
  }
  mapping_ = static_cast<uint8_t*>(mapping);
  data_ = mapping_ + (-reinterpret_cast<uintptr_t>(mapping) & (kHugePage - 1));
  madvise(data_, size_, MADV_DONTDUMP);
  madvise(data_, size_, MADV_NOHUGEPAGE);
  static const Topology topology = Topology::here();
  topology.spread_pages(data_, size_);
  if (huge_pages) use_huge_pages(data_, kAlwaysHuge, size_);
}

Arena::~Arena() { munmap(mapping_, size_ + kHugePage); }

void Arena::will_write(int64_t begin, int64_t end) {
  if (begin < kAlwaysHuge) use_huge_pages(data_, begin, end);
}

void Arena::discard(int64_t begin, int64_t end) {
  const int64_t page = sysconf(_SC_PAGESIZE), first = round_up(begin, page), last = end / page * page;
  if (first < last && madvise(data_ + first, last - first, MADV_DONTNEED) == 0) {
    std::memset(data_ + begin, 0, first - begin);
    begin = last;
  }
  std::memset(data_ + begin, 0, end - begin);
}

}  // namespace skv
