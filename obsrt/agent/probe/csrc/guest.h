// Calls obsrt's Python code on a thread of the program's.
//
// Python runs a signal's handler in whatever code comes next, which after a long op is ours. What
// the handler raises is the program's, and is raised when the program's own code goes on, as it
// would have been.
#pragma once

#include "python.h"

namespace obsrt::guest {

// `self` holds a function that keeps its own faults to itself, and what stands in for its result.
// It never raises.
PyObject* call(PyObject* self, PyObject* arguments, PyObject* keywords);

}  // namespace obsrt::guest
