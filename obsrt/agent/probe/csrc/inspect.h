// Looking at each op's tensors, which is done only on a sign of trouble or on request.
#pragma once

#include <c10/util/FunctionRef.h>

#include "thread.h"

namespace c10 {
struct FunctionSchema;
struct IValue;
}  // namespace c10

namespace obsrt::inspect {

// Runs an op whose arguments are on the stack, and looks at them and at its results.
void around(Thread&, const Operator&, const c10::FunctionSchema&, std::vector<c10::IValue>& stack,
            c10::function_ref<void()>);

bool checks_numerics();
void begin_afresh(bool checks_numerics);  // for a new session, or a forked child
void end_step();  // reads what the step's ops have left for the check of numerics

}  // namespace obsrt::inspect
