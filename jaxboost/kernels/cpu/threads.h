// Parallel loops on XLA's thread pool.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "runtime.h"

namespace jaxboost {

// How many threads pay their way, for a job of about `steps` memory operations.
inline int64_t ThreadsFor(ffi::ThreadPool& pool, int64_t steps) {
  return std::max<int64_t>(1, std::min(pool.num_threads(), steps / 20'000));
}

// Tasks that any thread may take. `task` is called only while the loop's caller still waits.
struct Job {
  std::function<void(int64_t)> task;
  int64_t n;
  std::atomic<int64_t> begun{0}, done{0};

  void Work() {
    for (int64_t i; (i = begun.fetch_add(1)) < n; done.fetch_add(1)) task(i);
  }
};

// A tree calls kernels in quick succession, and waking a thread can take longer than one of them. So a
// helper stays for a moment after each job, and watches this board for the next.
class Board {
 public:
  static Board& Get() {
    static Board* board = new Board;  // never destroyed, since helpers may outlast static destructors
    return *board;
  }

  void Post(ffi::ThreadPool& pool, const std::shared_ptr<Job>& job, int64_t helpers) {
    {
      std::lock_guard lock(mutex_);
      job_ = job;
    }
    posts_.fetch_add(1);
    for (int64_t i = watching_.load(); i < helpers; ++i) {
      watching_.fetch_add(1);
      pool.Schedule([this, poster = std::this_thread::get_id()] {
        if (poster != std::this_thread::get_id()) Watch();  // else the pool ran it inline, or too late
        watching_.fetch_sub(1);
      });
    }
  }

 private:
  void Watch() {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds kPatience(150);
    uint64_t seen = 0;
    for (auto until = Clock::now() + kPatience; Clock::now() < until; std::this_thread::yield()) {
      if (seen == posts_.load()) continue;
      seen = posts_.load();
      std::unique_lock lock(mutex_);
      const std::shared_ptr<Job> job = job_;
      lock.unlock();
      job->Work();
      until = Clock::now() + kPatience;
    }
  }

  std::mutex mutex_;
  std::shared_ptr<Job> job_;
  std::atomic<uint64_t> posts_{0};
  std::atomic<int64_t> watching_{0};
};

// Runs task(0) … task(n − 1). The caller takes tasks too and waits only for those already begun, so
// a pool that is busy, or that runs its work inline, cannot deadlock it.
template <class Task>
void ParallelFor(ffi::ThreadPool& pool, int64_t threads, int64_t n, const Task& task) {
  const auto job = std::make_shared<Job>();
  job->task = [&task](int64_t i) { Vectorised([&] { task(i); }); };
  job->n = n;
  if (std::min(threads, n) > 1) Board::Get().Post(pool, job, std::min(threads, n) - 1);
  job->Work();
  while (job->done.load() < n) std::this_thread::yield();
}

}  // namespace jaxboost
