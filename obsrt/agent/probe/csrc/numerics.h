// Finds the first op that makes a NaN or an infinity.
//
// Each tensor's least and greatest value go into a buffer on its own device. The buffers are read
// at the end of the step, which is the only wait, and the ops are then judged in their order.
#pragma once

#include <ATen/ops/aminmax.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <cmath>
#include <map>

#include "origins.h"

namespace obsrt::numerics {

constexpr int64_t kSlots = 1 << 18;              // tensors of one type on one device, in a step
constexpr size_t kMaxOps = 1 << 18;              // likewise
constexpr int64_t kReadEveryNs = 5'000'000'000;  // in a program with no steps
constexpr int kSkipsOfAHealthyScaler = 24;       // in a row; each halves its scale

enum Flaw { kNan = 1, kPlusInfinity = 2, kMinusInfinity = 4 };

inline int flaws_of(double value) {
  return std::isnan(value)    ? kNan
         : !std::isinf(value) ? 0
         : value > 0          ? kPlusInfinity
                              : kMinusInfinity;
}

struct Buffer {
  at::Tensor extremes, on_host;
  int64_t used = 0;
};

struct Seen {
  const void* storage;
  const Buffer* buffer;
  int64_t slot;
  bool is_single;

  int flaws() const {
    const double* pair = buffer->on_host.const_data_ptr<double>() + 2 * slot;
    return flaws_of(pair[0]) | flaws_of(pair[1]);
  }
};

struct Call {
  const Operator* op;
  origins::Origin origin;
  bool in_backward;
  int given_flaws = 0;  // of its numbers; all of them, if its result is not initialized
  uint64_t epoch = 0;
  std::vector<Seen> inputs = {}, outputs = {};
};

// An op that may be at fault. `why` is as in `NonfiniteKey`.
struct Source {
  const Call* call = nullptr;
  const char* why = "";
  int flaws = 0;
};

struct Fault {
  std::string op, why;
  origins::Origin origin;
  bool in_backward;
  int flaws;
  std::pair<uint64_t, const Call*> order;
};

class Checker {
 public:
  std::mutex mutex;  // for all of it; never held around Python code
  uint64_t epoch = 0;

  // With obsrt's keys and autograd's off.
  void look(const at::Tensor& tensor, std::vector<Seen>& into) {
    Buffer& buffer =
        buffers_[{tensor.device().type(), tensor.device().index(), tensor.scalar_type()}];
    if (!buffer.extremes.defined()) {
      const c10::InferenceMode for_good(false);
      buffer.extremes = at::zeros({2 * kSlots}, tensor.options().requires_grad(false));
    }
    if (buffer.used == kSlots) return;
    at::Tensor least = buffer.extremes.select(0, 2 * buffer.used),
               greatest = buffer.extremes.select(0, 2 * buffer.used + 1);
    at::aminmax_out(least, greatest, tensor);
    into.push_back(
        {tensor.storage().unsafeGetStorageImpl(), &buffer, buffer.used++, tensor.numel() == 1});
    is_full_ |= buffer.used > kSlots / 2;
  }

  void add(Call call) {
    if (call.epoch == epoch) calls_.push_back(std::move(call));
  }

  bool is_due() const {
    return is_full_ || calls_.size() > kMaxOps ||
           (!session.has_steps && steady_ns() - read_at_ > kReadEveryNs);
  }

  // The first fault of each line, in their order.
  std::vector<Fault> read(bool ends_step) {
    for (auto& [_, buffer] : buffers_) {
      if (!buffer.used) continue;
      const c10::Device device = buffer.extremes.device();
      if (!device.is_cpu())  // for the ops on every stream
        c10::impl::getDeviceGuardImpl(device.type())->synchronizeDevice(device.index());
      buffer.on_host = buffer.extremes.slice(0, 0, 2 * buffer.used).to(at::kCPU).to(at::kDouble);
      buffer.used = 0;
    }
    for (const Call& call : calls_) judge(call);
    if (ends_step && !has_scaler_) accuse_gradients();
    calls_.clear();
    sources_.clear();
    ++epoch, is_full_ = false, read_at_ = steady_ns();
    return std::exchange(faults_, {});
  }

 private:
  void judge(const Call& call) {
    if (call.op->name == "aten::_amp_foreach_non_finite_check_and_unscale_") {
      has_scaler_ = is_unscaled_ = true;
    } else if (call.op->name == "aten::_amp_update_scale_") {
      skips_ = of_gradients_.empty() ? 0 : skips_ + 1;
      if (skips_ >= kSkipsOfAHealthyScaler) accuse_gradients();
      of_gradients_.clear();
      is_unscaled_ = false;
    }
    int given = call.given_flaws;
    std::optional<Source> inherited;
    if (given & kNan) inherited.emplace();  // which excuses all that follows
    for (const Seen& input : call.inputs) {
      if (!input.flaws()) continue;
      given |= input.flaws();
      const auto found = sources_.find(input.storage);
      if (found != sources_.end() && !inherited) inherited = found->second;
    }
    for (const Seen& output : call.outputs) {
      const int flaws = output.flaws();
      if (!flaws) continue;
      const std::optional<Source> source = source_of(call, given, flaws, inherited);
      if (!source) {
        sources_.erase(output.storage);
        continue;
      }
      sources_[output.storage] = *source;
      for (const Seen& input : call.inputs) {  // whose first use explains its later ones
        if (input.flaws() & kNan) sources_.try_emplace(input.storage, *source);
      }
      if (source->call && does_harm(*source, call, output)) accuse(*source);
    }
  }

  static std::optional<Source> source_of(const Call& call, int given, int flaws,
                                         std::optional<Source> inherited) {
    if (inherited) return inherited;
    if (!given) return Source{&call, "finite", flaws};
    if (given & kNan) return Source{&call, "given", kNan};
    if (flaws & kNan) return Source{&call, "infinite", flaws};
    return std::nullopt;  // a mask, on its way
  }

  static bool does_harm(const Source& source, const Call& call, const Seen& output) {
    // Data may have gaps that the program fills, and the logarithm of zero may be a mask.
    if (source.why == std::string_view("given")) return call.in_backward;
    return output.flaws() != kMinusInfinity || output.is_single || call.in_backward;
  }

  void accuse(const Source& source) {
    const Call& call = *source.call;
    // A scaler expects gradients to overflow now and then, and skips those steps.
    auto& faults = call.in_backward || is_unscaled_ ? of_gradients_ : faults_;
    auto is_it = [&](const Fault& each) { return each.origin.id == call.origin.id; };
    if (faults.size() < 64 && std::ranges::none_of(faults, is_it))
      faults.push_back(
          {call.op->name, source.why, call.origin, call.in_backward, source.flaws, {epoch, &call}});
  }

  void accuse_gradients() {
    for (Fault& each : std::exchange(of_gradients_, {})) faults_.push_back(std::move(each));
    std::ranges::stable_sort(faults_, {}, &Fault::order);
  }

  std::map<std::tuple<c10::DeviceType, int, at::ScalarType>, Buffer> buffers_;
  std::vector<Call> calls_;
  std::unordered_map<const void*, Source> sources_;  // of the flaws in each storage
  std::vector<Fault> faults_, of_gradients_;
  bool is_full_ = false, has_scaler_ = false, is_unscaled_ = false;
  int skips_ = 0;
  int64_t read_at_ = steady_ns();
};

inline std::atomic<Checker*> checker = nullptr;  // null while the check is off
inline std::atomic<int> captures = 0;            // of CUDA graphs, which would take in the check

}  // namespace obsrt::numerics
