#include "runtime/pool.h"

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/spin.h"
#include "runtime/topology.h"

namespace skv {
namespace {

// Long enough to bridge the gap between two tasks, short enough that an idle pool costs nothing.
constexpr auto kHelperSpin = std::chrono::microseconds(500);
// After a wait for a GPU, this bridges the gap to the next token. Waking costs that token 0.1 to 0.2 ms.
constexpr auto kLinger = std::chrono::milliseconds(3);

}  // namespace

// A pool's threads and queue. They are apart from the Pool so that a forked child can replace them.
class Pool::Workers final : public Team {
 public:
  explicit Workers(int threads) : threads_(threads), shares_(threads) {}

  ~Workers() override {
    drain();
    {
      std::scoped_lock lock(mutex_, sleep_mutex_);
      stopping_ = true;
    }
    queued_.notify_all();
    loop_started_.notify_all();
    if (driver_.joinable()) driver_.join();
    for (std::thread& helper : helpers_) helper.join();
  }

  int size() const override { return threads_; }
  void stay_awake(bool awake) override { awake_until_ = awake ? Clock::time_point::max() : Clock::now() + kLinger; }
  bool inherited_by_fork() const { return process_ != getpid(); }

  void submit(std::span<const std::shared_ptr<const Work>> works) {
    {
      std::lock_guard lock(mutex_);
      if (!driver_.joinable()) driver_ = std::thread([this] { drive_in_background(); });
      queue_.insert(queue_.end(), works.begin(), works.end());
    }
    queued_.notify_one();
  }

  void drain() {
    std::unique_lock lock(mutex_);
    drain(lock);
  }

  void run_now(const Work& work, Team& team) {
    std::unique_lock lock(mutex_);
    drain(lock);
    const std::exception_ptr error = drive(lock, [&] { work(team); });
    if (!queue_.empty()) queued_.notify_one();
    if (error) std::rethrow_exception(error);
  }

  void check() {
    std::lock_guard lock(mutex_);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  template <class F>
  std::exception_ptr drive(std::unique_lock<std::mutex>& lock, F task) {
    std::exception_ptr error;
    busy_ = true;
    lock.unlock();
    try {
      task();
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    busy_ = false;
    finished_.notify_all();
    return error;
  }

  void drive_queue(std::unique_lock<std::mutex>& lock) {
    while (!queue_.empty()) {
      std::shared_ptr<const Work> work = std::move(queue_.front());
      queue_.pop_front();
      const std::exception_ptr error = drive(lock, [&] { (*std::exchange(work, nullptr))(*this); });
      if (!error_) error_ = error;
    }
  }

  void drain(std::unique_lock<std::mutex>& lock) {
    finished_.wait(lock, [this] { return !busy_; });
    drive_queue(lock);
  }

  void drive_in_background() {
    std::unique_lock lock(mutex_);
    for (;;) {
      queued_.wait(lock, [this] { return stopping_ || (!busy_ && !queue_.empty()); });
      if (stopping_) return;
      drive_queue(lock);
    }
  }

  // Each thread starts on the same range of every loop, so that it finds its data in its own cache. It takes
  // from the others' shares when its own is done.
  void run(int count, Body body, void* context) override {
    if (std::ssize(helpers_) + 1 < threads_) start_helpers();
    loop_ = {body, context, count};
    unfinished_.store(count, std::memory_order_relaxed);
    for (int i = threads_ - 1; i >= 0; --i) {
      shares_[i].unclaimed.store(share_end(i) - share_end(i - 1), std::memory_order_release);
    }
    if (sleepers_.fetch_add(0) > 0) {  // a read-modify-write, so that it is ordered after the stores
      std::lock_guard lock(sleep_mutex_);
      loop_started_.notify_all();
    }
    take_items(0);
    spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; }, Clock::duration::max());
  }

  // The driver may be the caller's own thread, so it is never moved. It is counted on the first core.
  void start_helpers() {
    const Topology topology = Topology::here();
    for (int i = static_cast<int>(helpers_.size()) + 1; i < threads_; ++i) {
      helpers_.emplace_back([this, i, topology] {
        topology.place_thread(i);
        help(i);
      });
    }
  }

  int share_end(int thread) const {
    return static_cast<int>((int64_t{loop_.count} * (thread + 1) + threads_ - 1) / threads_);
  }

  // A successful claim keeps the loop open, so `loop_` is safe to read after it, and only then.
  void take_items(int thread) {
    for (int i = 0; i < threads_; ++i) {
      const int owner = (thread + i) % threads_;
      std::atomic<int>& unclaimed = shares_[owner].unclaimed;
      int finished = 0;
      for (int left; unclaimed.load(std::memory_order_relaxed) > 0 && (left = unclaimed.fetch_sub(1)) > 0; ++finished) {
        loop_.body(loop_.context, share_end(owner) - left);
      }
      if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
    }
  }

  void help(int thread) {
    const auto wanted = [&] { return shares_[thread].unclaimed.load() > 0 || stopping_.load(); };
    while (!stopping_) {
      if (spin_until(wanted, kHelperSpin)) {
        take_items(thread);
      } else if (Clock::now() > awake_until_.load()) {
        std::unique_lock lock(sleep_mutex_);
        ++sleepers_;
        if (!wanted()) loop_started_.wait(lock);
        --sleepers_;
      }
    }
  }

  const int threads_;
  const pid_t process_ = getpid();
  std::thread driver_;
  std::vector<std::thread> helpers_;

  std::mutex mutex_;  // guards the queue, `busy_` and `error_`
  std::condition_variable queued_, finished_;
  std::deque<std::shared_ptr<const Work>> queue_;
  bool busy_ = false;
  std::exception_ptr error_;

  std::mutex sleep_mutex_;
  std::condition_variable loop_started_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<Clock::time_point> awake_until_{};

  // The parallel loop that is running.
  alignas(64) struct {
    Body body;
    void* context;
    int count;
  } loop_{};
  // How many items of one thread's share of the loop are still to be claimed.
  struct alignas(64) Share {
    std::atomic<int> unclaimed{0};
  };
  std::vector<Share> shares_;
  alignas(64) std::atomic<int> unfinished_{0};
};

Pool::Pool(int threads) : threads_(threads), workers_(new Workers(threads)) {}

Pool::~Pool() {
  if (!workers_.load()->inherited_by_fork()) delete workers_.load();
}

// A forked child has none of the threads, and their locks may be held: it abandons them and starts anew.
Pool::Workers& Pool::workers() {
  if (Workers* current = workers_.load(); current->inherited_by_fork()) {
    auto fresh = std::make_unique<Workers>(threads_);
    if (workers_.compare_exchange_strong(current, fresh.get())) fresh.release();
  }
  return *workers_.load();
}

void Pool::submit(std::span<const std::shared_ptr<const Work>> works) { workers().submit(works); }
void Pool::drain() { workers().drain(); }
void Pool::check() { workers().check(); }

void Pool::sync() {
  drain();
  check();
}

void Pool::run(const Work& work, Team* team) { workers().run_now(work, team ? *team : workers()); }

}  // namespace skv
