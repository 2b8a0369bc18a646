// commkit._shm: the collectives as one function on Python's stable ABI, which releases the GIL.
#include <Python.h>

#include "collectives.h"

namespace commkit::shm {
namespace {

enum Kind : u64 { kAllReduce, kAllReduceNorm, kReduceScatter, kAllGather, kAllToAll };

// What commkit/backends/shm_memory.py packs once for a call. Its sizes follow it.
struct Plan {
  Team team;
  u64 call;
  Kind kind;
  u64 format;  // an index into kFormats
};

// In the order of commkit.core.call.FLOATS.
const Arithmetic kFormats[] = {
    arithmetic_for<Bf16>(), arithmetic_for<F16>(), arithmetic_for<F32>()};

bool is_interrupted() {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return raised;
}

Status perform(const Plan& plan, const char* x, char* out, const Norm& norm) {
  Exchange all(plan.team, plan.call, is_interrupted);
  if (all.status != kDone) return all.status;
  const Arithmetic& math = kFormats[plan.format];
  const u64* sizes = reinterpret_cast<const u64*>(&plan + 1);
  switch (plan.kind) {
    case kAllReduce: all_reduce(all, math, x, out, sizes[0]); break;
    case kAllReduceNorm: all_reduce_norm(all, math, x, out, sizes[0], sizes[1], norm); break;
    case kReduceScatter: reduce_scatter(all, math, x, out, {sizes, all.size}); break;
    case kAllGather: all_gather(all, x, out, {sizes, all.size}); break;
    case kAllToAll: all_to_all(all, x, out, {sizes, all.size}, {sizes + all.size, all.size}); break;
  }
  return all.status;
}

// run(plan, x, out), and for a norm the fields of Norm after those. Tensors are addresses.
PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 && count != 10)
    return PyErr_Format(PyExc_TypeError, "run takes 3 or 10 arguments");
  const auto at = [&](int i) { return static_cast<char*>(PyLong_AsVoidPtr(args[i])); };
  const char *plan = PyBytes_AsString(args[0]), *x = at(1);
  char* out = at(2);
  Norm norm = {};
  if (count == 10) {
    norm = {at(3), at(4), at(5), at(6), at(7),
            PyFloat_AsDouble(args[8]), PyFloat_AsDouble(args[9])};
  }
  if (PyErr_Occurred()) return nullptr;
  Status status;
  Py_BEGIN_ALLOW_THREADS;
  status = perform(*reinterpret_cast<const Plan*>(plan), x, out, norm);
  Py_END_ALLOW_THREADS;
  return status == kInterrupted ? nullptr : PyLong_FromLong(status);
}

PyMethodDef kMethods[] = {{"run", reinterpret_cast<PyCFunction>(run), METH_FASTCALL}, {}};
PyModuleDef kModule = {PyModuleDef_HEAD_INIT, "commkit._shm", nullptr, 0, kMethods};

}  // namespace
}  // namespace commkit::shm

PyMODINIT_FUNC PyInit__shm() { return PyModuleDef_Init(&commkit::shm::kModule); }
