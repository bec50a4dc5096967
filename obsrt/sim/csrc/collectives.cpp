// The work of a collective on a simulated GPU: gloo's work, with the device's tensors for a result.
//
// Gloo's own works will not do. Their futures hold the host's views, and those of sends and
// receives have no future, never say that they are complete, and hang if waited for twice.
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <list>
#include <thread>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "host_call.h"

namespace obsrt::sim {
namespace {

using Tensors = std::vector<at::Tensor>;

class Work final : public c10d::Work {
 public:
  Work(c10::intrusive_ptr<c10d::Work> carried, Tensors results, Tensors used)
      : carried_(std::move(carried)), results_(std::move(results)), used_(std::move(used)) {}

  // On a thread of its own, which never drops a tensor: that can need the GIL.
  void follow() {
    const c10::DeviceGuard for_callbacks(used_.front().device());
    std::exception_ptr failure;
    try {
      carried_->wait();
    } catch (...) {
      failure = std::current_exception();
    }
    failure ? future_->setError(failure) : future_->markCompleted(results_);
    finish(failure);
  }

  bool wait(std::chrono::milliseconds timeout) override;
  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  const c10::intrusive_ptr<c10d::Work> carried_;
  const Tensors results_, used_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
};

struct Followed {
  c10::intrusive_ptr<Work> work;
  std::thread thread;
};

std::mutex mutex;
auto& followed = *new std::list<Followed>;

void forget_finished() {
  std::list<Followed> finished;
  {
    std::lock_guard lock(mutex);
    for (auto each = followed.begin(); each != followed.end();) {
      const auto at = each++;
      if (at->work->isCompleted()) finished.splice(finished.end(), followed, at);
    }
  }
  for (Followed& each : finished) each.thread.join();
}

bool Work::wait(std::chrono::milliseconds timeout) {
  c10d::Work::wait(timeout);
  forget_finished();
  return true;
}

c10::intrusive_ptr<c10d::Work> follow(c10::intrusive_ptr<c10d::Work> carried, Tensors results,
                                      Tensors used) {
  forget_finished();
  auto work = c10::make_intrusive<Work>(std::move(carried), std::move(results), std::move(used));
  std::lock_guard lock(mutex);
  followed.push_back({work, std::thread(&Work::follow, work.get())});
  return work;
}

// DDP warns on a device that has no timer for its statistics.
struct Timer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const auto from = getTimestamp(start), to = getTimestamp(end);
    return from && to && *to >= *from ? std::optional(*to - *from) : std::nullopt;
  }
};

}  // namespace

// Blocks until the collectives begun so far have ended. Call it without the GIL.
OBSRT_EXPORT void obsrt_sim_wait_for_collectives() {
  std::vector<c10::intrusive_ptr<c10::ivalue::Future>> futures;
  {
    std::lock_guard lock(mutex);
    for (const Followed& each : followed) futures.push_back(each.work->getFuture());
  }
  for (const auto& future : futures) future->wait();
}

OBSRT_EXPORT void obsrt_sim_add_collectives() {
  auto& ops = *new torch::Library(torch::Library::DEF, "_obsrt_sim", {}, __FILE__, __LINE__);
  ops.def("as_host", [](at::Tensor tensor) { return as_host(tensor); });
  ops.def("follow", &follow);
  // Python cannot look into a reduction that has come through the dispatcher, nor make one.
  using Reduction = c10::intrusive_ptr<c10d::ReduceOp>;
  ops.def("reduction", [](int64_t kind) {
    return Reduction::make(static_cast<c10d::ReduceOp::RedOpType>(kind));
  });
  ops.def("kind_of", [](Reduction reduction) { return int64_t{reduction->op_}; });
  ops.def("factor_of", [](Reduction reduction) {
    const auto& given = static_cast<c10d::NCCLPreMulSumSupplement&>(*reduction->supplement_);
    const at::Tensor& tensor = given.tensor_factor;
    return tensor.defined() ? as_host(tensor).item<double>() : given.double_factor;
  });
  c10d::TimerRegistry()->Register(c10::kPrivateUse1,
                                  [](c10::Device) { return std::make_unique<Timer>(); });
  pthread_atfork(nullptr, nullptr, [] {  // the threads stay in the parent
    new (&mutex) std::mutex;
    new (&followed) std::list<Followed>;
  });
}

}  // namespace obsrt::sim
