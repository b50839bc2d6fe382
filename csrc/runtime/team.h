// Parallel loops, and the kinds of thread team that run them.
#pragma once

#include <atomic>
#include <exception>

namespace skv {

// A set of threads that run one parallel loop at a time.
class Team {
 public:
  using Body = void (*)(void* context, int index);

  virtual ~Team() = default;
  virtual int size() const = 0;

  // Keeps the threads from sleeping while the caller waits for work that is certain to come, and for a moment after.
  virtual void stay_awake(bool) {}

  // Calls body(0) to body(count - 1) on the team, the caller included, and rethrows the first exception.
  // Indices are claimed one by one, so a slow or absent thread delays only the item that it holds.
  template <class F>
  void for_each(int count, F body) {
    if (count <= 1 || size() == 1) {
      for (int i = 0; i < count; ++i) body(i);
      return;
    }
    std::atomic<bool> failed{false};
    std::exception_ptr error;
    auto guarded = [&](int index) {
      try {
        body(index);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    };
    run(count, [](void* context, int index) { (*static_cast<decltype(guarded)*>(context))(index); }, &guarded);
    if (error) std::rethrow_exception(error);
  }

 private:
  virtual void run(int count, Body body, void* context) = 0;
};

// The calling thread alone, for work inside an item of another team's loop.
class SerialTeam final : public Team {
 public:
  int size() const override { return 1; }

 private:
  void run(int, Body, void*) override {}  // for_each never shares out the work of a team of one
};

// At most `size` threads of a larger team at a time.
class SubTeam final : public Team {
 public:
  SubTeam(Team& whole, int size) : whole_(whole), size_(size) {}
  int size() const override { return size_; }

 private:
  void run(int count, Body body, void* context) override {
    std::atomic<int> next{0};
    whole_.for_each(size_, [&](int) {
      for (int i = next++; i < count; i = next++) body(context, i);
    });
  }

  Team& whole_;
  int size_;
};

// The threads of an OpenMP runtime that is already in the process: torch's.
//
// Those threads spin for milliseconds after each operator. A model on the CPU calls us between operators, so
// threads of our own would fight them for the cores. Borrowing them costs nothing, and they are awake.
class OpenMpTeam final : public Team {
 public:
  using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);  // GOMP_parallel

  OpenMpTeam(Parallel parallel, int size) : parallel_(parallel), size_(size) {}
  int size() const override { return size_; }

 private:
  void run(int count, Body body, void* context) override {
    std::atomic<int> joined{0}, next{0};
    auto work = [&] {
      if (joined++ >= size_) return;
      for (int i = next++; i < count; i = next++) body(context, i);
    };
    // Asking for fewer threads than torch does would make the runtime end and restart the others.
    parallel_([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, 0, 0);
  }

  Parallel parallel_;
  int size_;
};

}  // namespace skv
