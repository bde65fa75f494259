// Threads that help whoever calls `parallel_for`. Several devices of one process may call it at once.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace moe {

// While it lives, this thread takes subnormal numbers for zero, as XLA's do. Many CPUs are very slow with them.
class FlushSubnormals {
 public:
  FlushSubnormals() { write(before_ | kFlush); }
  ~FlushSubnormals() { write(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR's FTZ and DAZ
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR's FZ
  static uint64_t read() { uint64_t bits; asm volatile("mrs %0, fpcr" : "=r"(bits)); return bits; }
  static void write(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  const uint64_t before_ = read();
};

class Pool {
 public:
  static Pool& shared() {
    static Pool* pool = new Pool;  // never destroyed: its threads outlive main
    return *pool;
  }

  // Runs body(0) to body(count - 1) on this thread and at most `threads - 1` others.
  void parallel_for(int count, int threads, const std::function<void(int)>& body) {
    Loop loop{body, count, std::min(threads, count) - 1};
    const int wanted = loop.vacancies;
    if (wanted <= 0) return loop.run();
    {
      std::lock_guard<std::mutex> lock(mutex_);
      for (wanted_ += wanted; workers_ < wanted_; ++workers_) hire();
      open_.push_back(&loop);
      ++posted_;
    }
    wake_.notify_all();
    loop.run();
    {
      std::lock_guard<std::mutex> lock(mutex_);
      open_.erase(std::find(open_.begin(), open_.end(), &loop));
      wanted_ -= wanted;
    }
    while (loop.helpers.load(std::memory_order_acquire)) std::this_thread::yield();
  }

  struct Loop {
    const std::function<void(int)>& body;
    int count, vacancies;
    std::atomic<int> next{0}, helpers{0};

    void run() {
      const FlushSubnormals meanwhile;
      for (int index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) body(index);
    }
  };

 private:
  // Long enough to bridge the gap between two stages, and too short to take a core from the caller's other work.
  static constexpr std::chrono::microseconds kLinger{60};

  // A loop needs no helpers, so one that cannot be started is done without.
  void hire() {
    try {
      std::thread([this] { work(); }).detach();
    } catch (const std::system_error&) {
      std::fputs("this process is out of threads, so the CPU kernel goes on with one fewer\n", stderr);
    }
  }

  void work() {
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      const auto found = std::find_if(open_.begin(), open_.end(), [](Loop* loop) { return loop->vacancies > 0; });
      const uint64_t seen = posted_;
      if (found == open_.end()) {
        wake_.wait(lock, [&] { return posted_ != seen; });
        continue;
      }
      Loop* loop = *found;
      --loop->vacancies;
      ++loop->helpers;
      lock.unlock();
      loop->run();
      loop->helpers.fetch_sub(1, std::memory_order_release);
      const auto until = std::chrono::steady_clock::now() + kLinger;
      while (posted_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Loop*> open_;
  std::atomic<uint64_t> posted_{0};
  int workers_ = 0, wanted_ = 0;
};

// The threads of one call.
struct Team {
  using OpenMp = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);  // GOMP_parallel

  int threads;
  OpenMp openmp = nullptr;  // the caller's own team, if it has one: idle, those threads would spin against the pool's

  void parallel_for(int count, const std::function<void(int)>& body) const {
    if (!openmp || std::min(threads, count) < 2) return Pool::shared().parallel_for(count, threads, body);
    // The team keeps its size, since changing that ends threads. Those past our number do nothing.
    Pool::Loop loop{body, count, threads};
    const auto join = [](void* shared) {
      if (Pool::Loop& own = *static_cast<Pool::Loop*>(shared); own.helpers++ < own.vacancies) own.run();
    };
    openmp(join, &loop, 0, 0);
  }
};

}  // namespace moe
