#include "thread_pool.h"

#include <thread>

namespace pynorm::cpu {
namespace {

thread_local ThreadPool* lent_pool = nullptr;

// A Team outlives the call if a helper starts late, so the last member to leave deletes it.
class Team {
 public:
  Team(const ThreadPool& pool, SharedTasks tasks, int size)
      : pool_(pool), tasks_(std::move(tasks)), size_(size) {}

  void lead() {
    invite_helpers(0);
    tasks_.work(0, size_, size_);
    is_over_ = true;
    while (working_ > 0) std::this_thread::yield();
    leave();
  }

 private:
  static void help(void* data) {
    Team& team = *static_cast<Team*>(data);
    ++team.working_;
    if (!team.is_over_) {
      const int thread = ++team.helpers_;
      team.invite_helpers(thread);
      team.tasks_.work(thread, team.size_);
    }
    --team.working_;
    team.leave();
  }

  // Waking a thread takes microseconds, so each member wakes only two.
  void invite_helpers(int thread) {
    for (int next = 2 * thread + 1; next < std::min(size_, 2 * thread + 3); ++next) {
      ++members_;
      if (!pool_.schedule(help, this)) --members_;
    }
  }

  void leave() {
    if (--members_ == 0) delete this;
  }

  const ThreadPool& pool_;
  SharedTasks tasks_;
  const int size_;
  std::atomic<int> members_{1}, helpers_{0}, working_{0};
  std::atomic<bool> is_over_{false};
};

}  // namespace

ThreadPool::ThreadPool() { lent_pool = this; }
ThreadPool::~ThreadPool() { lent_pool = nullptr; }
ThreadPool* ThreadPool::of_this_thread() { return lent_pool; }

void ThreadPool::run(SharedTasks tasks, int threads) const {
  (new Team(*this, std::move(tasks), std::clamp(size(), 1, threads)))->lead();
}

}  // namespace pynorm::cpu
