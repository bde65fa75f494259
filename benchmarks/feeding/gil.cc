// Samples the process's processor time, and counts the samples that land on a thread which holds the GIL.
// A sampler in another process would also count the time for which that thread waits for a core.
#include <signal.h>
#include <sys/time.h>

#include <atomic>

extern "C" int PyGILState_Check();

static std::atomic<long> samples[2];  // without the GIL, and with it

extern "C" void Start() {
  struct sigaction action = {};
  action.sa_handler = [](int) { ++samples[PyGILState_Check() != 0]; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGPROF, &action, nullptr);
  const itimerval often = {{0, 1000}, {0, 1000}};  // The kernel's tick may be longer.
  setitimer(ITIMER_PROF, &often, nullptr);
}

extern "C" long Samples(int with_gil) { return samples[with_gil]; }
