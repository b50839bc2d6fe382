// Locking that survives `fork`.
#pragma once

#include <pthread.h>

#include <mutex>
#include <set>

namespace skv {

// A mutex that `fork` waits for, so that the child finds it free and what it guards whole. No thread may hold two at
// once, or wait for the GIL while it holds one.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex() {
    std::lock_guard lock(all().mutex);
    all().members.insert(this);
  }

  ~ForkSafeMutex() {
    std::lock_guard lock(all().mutex);
    all().members.erase(this);
  }

 private:
  // Every live ForkSafeMutex, for the fork handlers to lock.
  struct All {
    All() { pthread_atfork(lock_all, unlock_all, unlock_all); }
    std::mutex mutex;
    std::set<std::mutex*> members;
  };

  // Never destroyed: threads may outlive the static destructors.
  static All& all() {
    static All* const instance = new All;
    return *instance;
  }

  static void lock_all() {
    all().mutex.lock();
    for (std::mutex* member : all().members) member->lock();
  }

  static void unlock_all() {
    for (std::mutex* member : all().members) member->unlock();
    all().mutex.unlock();
  }
};

}  // namespace skv
