// Calls obsrt's Python code on a thread of the program's.
//
// Python runs a signal's handler in whatever code comes next, which after a long op is ours. What
// the handler raises is the program's, and is raised when the program's own code goes on, as it
// would have been.
#pragma once

#include <sys/syscall.h>

#include "timeline.h"

namespace obsrt::guest {

class Postponed {
 public:
  // Takes the exception that is set.
  Postponed() { PyErr_Fetch(&type_, &value_, &traceback_); }

  static void raise_later(Postponed* it) {
    if (!it) return;
    if (syscall(SYS_gettid) == getpid() && !Py_AddPendingCall(raise, it)) return;
    // Another thread has sent it, and such an exception is only a class.
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), it->type_);
    for (PyObject* each : {it->type_, it->value_, it->traceback_}) Py_DecRef(each);
    delete it;
  }

 private:
  static int raise(void* self) {
    const std::unique_ptr<Postponed> it(static_cast<Postponed*>(self));
    PyErr_Restore(it->type_, it->value_, it->traceback_);
    return -1;
  }

  PyObject *type_, *value_, *traceback_;
};

// `self` holds a function that keeps its own faults to itself, and what stands in for its result.
// It never raises.
inline PyObject* call(PyObject* self, PyObject* arguments, PyObject* keywords) {
  Postponed* before = Py_MakePendingCalls() ? new Postponed : nullptr;
  Thread& thread = this_thread();
  const timeline::Own ours(thread, thread.running);
  PyObject* result = PyObject_Call(PyTuple_GetItem(self, 0), arguments, keywords);
  Postponed* during = result ? nullptr : new Postponed;
  if (!result || python::is_none(result)) {
    Py_DecRef(result);
    Py_IncRef(result = PyTuple_GetItem(self, 1));
  }
  Postponed::raise_later(before);
  Postponed::raise_later(during);
  return result;
}

}  // namespace obsrt::guest
