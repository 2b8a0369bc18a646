// commkit._shm: the collectives as one function on Python's stable ABI, which releases the GIL.
#include <Python.h>

#include <array>

#include "experts.h"
#include "reductions.h"

namespace commkit::shm {
namespace {

enum Kind : u64 {
  kAllReduce, kAllReduceNorm, kReduceScatter, kAllGather, kAllToAll, kDispatch, kCombine
};

// What commkit/backends/shm_memory.py packs once for a call. Its sizes follow it.
struct Plan {
  Team team;
  u64 call;
  Kind kind;
  Format format;
  Reduction reduction;
};

// What each run is given, a word for each field. All kinds but the dispatch start with x and out.
struct Operands {
  const char* x;
  char* out;
  union {
    Norm norm;
    Routes routes;
  };
};

constexpr Py_ssize_t kMostWords = sizeof(Dispatch) / sizeof(u64);
using Words = std::array<u64, kMostWords>;
static_assert(sizeof(Operands) <= sizeof(Words));

bool is_interrupted() {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return raised;
}

Status perform(const Plan& plan, const Words& words) {
  Exchange all(plan.team, plan.call, is_interrupted);
  if (all.status != kDone) return all.status;
  const Arithmetic math = arithmetic_for(plan.format, plan.reduction);
  const u64* sizes = reinterpret_cast<const u64*>(&plan + 1);
  const Operands given = bits_as<Operands>(words);
  const char* x = given.x;
  char* out = given.out;
  switch (plan.kind) {
    case kAllReduce: all_reduce(all, math, x, out, sizes[0]); break;
    case kAllReduceNorm: all_reduce_norm(all, math, x, out, sizes[0], sizes[1], given.norm); break;
    case kReduceScatter: reduce_scatter(all, math, x, out, {sizes, all.size}); break;
    case kAllGather: all_gather(all, x, out, {sizes, all.size}); break;
    case kAllToAll: all_to_all(all, x, out, {sizes, all.size}, {sizes + all.size, all.size}); break;
    case kDispatch: dispatch(all, bits_as<Dispatch>(words)); break;
    case kCombine: combine(all, math, x, out, sizes[0], given.routes); break;
  }
  return all.status;
}

// run(plan, *words). A word is an address, a count or a float.
PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 1 || count > 1 + kMostWords) {
    return PyErr_Format(PyExc_TypeError, "run takes a plan and up to %zd words", kMostWords);
  }
  const char* plan = PyBytes_AsString(args[0]);
  Words words = {};
  for (Py_ssize_t i = 1; i < count; ++i) {
    words[i - 1] = PyFloat_Check(args[i]) ? bits_as<u64>(PyFloat_AsDouble(args[i]))
                                          : PyLong_AsUnsignedLongLong(args[i]);
  }
  if (PyErr_Occurred()) return nullptr;
  Status status;
  Py_BEGIN_ALLOW_THREADS;
  status = perform(*reinterpret_cast<const Plan*>(plan), words);
  Py_END_ALLOW_THREADS;
  return status == kInterrupted ? nullptr : PyLong_FromLong(status);
}

PyMethodDef kMethods[] = {{"run", reinterpret_cast<PyCFunction>(run), METH_FASTCALL}, {}};
PyModuleDef kModule = {PyModuleDef_HEAD_INIT, "commkit._shm", nullptr, 0, kMethods};

}  // namespace
}  // namespace commkit::shm

PyMODINIT_FUNC PyInit__shm() { return PyModuleDef_Init(&commkit::shm::kModule); }
