// The pool behind CPUInfer: tasks run in the order submitted, each spread over the threads.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>

#include "runtime/team.h"

namespace skv {

using Work = std::function<void(Team&)>;

// Runs queued tasks on `threads` threads: one drives a task, and the others help it. The driver is a caller of `drain`
// when there is one, and otherwise a background thread. Threads start when first needed, and sleep when idle.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();  // finishes what is queued

  int threads() const { return threads_; }

  void submit(std::span<const std::shared_ptr<const Work>> works);
  void submit(const std::shared_ptr<const Work>& work) { submit({&work, 1}); }

  // Returns when everything queued has run.
  void drain();

  // Drains, then throws the first error that a task has raised since the last `check`.
  void sync();
  void check();

  // Runs `work` on this thread after what is queued, with `team` if given. Its error goes to this caller.
  void run(const Work& work, Team* team = nullptr);

 private:
  class Workers;
  Workers& workers();

  const int threads_;
  std::atomic<Workers*> workers_;
};

}  // namespace skv
