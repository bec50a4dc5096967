// The bridge to the placer, which is Python and is called only for a likely mismatch.
#pragma once

#include "watch.h"

namespace obsrt {

// Visits each tensor of an argument, whether it is one tensor or a list of them.
template <class Visit>
void for_each_tensor(const c10::IValue& argument, Visit visit) {
  if (argument.isTensor()) {
    visit(argument.toTensor());
  } else if (argument.isList()) {
    for (const c10::IValue& item : argument.toListRef()) {
      if (item.isTensor()) visit(item.toTensor());
    }
  }
}

// One call's arguments, and the copies that stand in for some of them.
class PlacedCall {
 public:
  PlacedCall(Operator& op, c10::ArrayRef<c10::IValue> arguments)
      : op_(op), arguments_(arguments.vec()) {}

  const Stack& arguments() const { return arguments_; }

  // Places the inputs before the op runs. True if any moved.
  bool prepare() { return looks_mismatched() && ask_placer(std::nullopt); }

  // Places the inputs after PyTorch refused them. True if the op should run again.
  bool recover(const std::exception& error) {
    // Only a plain RuntimeError may become a PlacementError, or handlers would stop matching.
    if (typeid(error) == typeid(c10::Error)) {
      return ask_placer(static_cast<const c10::Error&>(error).what_without_backtrace());
    }
    const std::string_view text = error.what();
    constexpr std::string_view kFromPython = "RuntimeError: ";
    return text.starts_with(kFromPython) &&
           ask_placer(std::string(text.substr(kFromPython.size())));
  }

  // Carries writes from the copies to the program's own tensors, and returns those instead.
  void finish(Stack& results) const {
    if (written_.empty()) return;
    static const Callback& write_back = *new Callback("_obsrt::write_back", Callback::kPlacers);
    write_back({written_, stand_ins_});
    for (c10::IValue& result : results) {
      for (size_t i = 0; i < written_.size(); ++i) {
        if (result.isTensor() && result.toTensor().is_same(stand_ins_[i])) result = written_[i];
      }
    }
  }

 private:
  // As `Role` in obsrt/agent/placement/rules.py.
  enum Role { kPlaced, kHostAllowed, kHostOnly, kAnywhere, kWritten };

  const std::vector<int64_t>& roles() const {
    const auto* roles = op_.roles.load(std::memory_order_acquire);
    if (!roles || roles->size() != arguments_.size()) {
      static const Callback& ask = *new Callback("_obsrt::roles", Callback::kPlacers);
      roles = new std::vector(ask({op_.name, op_.overload})[0].toIntVector());
      op_.roles.store(roles, std::memory_order_release);
    }
    return *roles;
  }

  // Keeps the everyday mixes, such as CPU indices and scalars, out of Python.
  bool looks_mismatched() const {
    const auto& role = roles();
    Devices devices;
    bool off_host = false;
    for (size_t i = 0; i < std::min(role.size(), arguments_.size()); ++i) {
      if (role[i] == kAnywhere) continue;
      for_each_tensor(arguments_[i], [&](const at::Tensor& tensor) {
        if (!tensor.defined()) return;
        if (role[i] == kHostOnly) {
          off_host |= !tensor.is_cpu();
        } else if (!tensor.is_cpu() || role[i] == kWritten ||
                   (role[i] == kPlaced && tensor.dim() > 0)) {
          devices.add(tensor);
        }
      });
    }
    return off_host || devices.mixed();
  }

  bool ask_placer(std::optional<std::string> refusal) {
    static const Callback& place = *new Callback("_obsrt::place", Callback::kPlacers);
    c10::impl::GenericList boxed(c10::AnyType::get());
    for (const c10::IValue& argument : arguments_) boxed.push_back(argument);
    const Stack plan = place({op_.name, op_.overload, boxed, refusal});

    const auto positions = plan[0].toIntVector(), items = plan[1].toIntVector();
    const auto copies = plan[2].toTensorVector();
    std::unordered_set<int64_t> own_lists;  // the caller's lists must stay as they are
    for (size_t i = 0; i < copies.size(); ++i) {
      c10::IValue& argument = arguments_.at(positions[i]);
      if (!argument.isList()) {
        argument = copies[i];
        continue;
      }
      if (own_lists.insert(positions[i]).second) argument = argument.toList().copy();
      argument.toList().set(items[i], copies[i]);
    }
    for (const at::Tensor& tensor : plan[3].toTensorVector()) written_.push_back(tensor);
    for (const at::Tensor& tensor : plan[4].toTensorVector()) stand_ins_.push_back(tensor);
    return !copies.empty();
  }

  Operator& op_;
  Stack arguments_;
  std::vector<at::Tensor> written_, stand_ins_;
};

}  // namespace obsrt
