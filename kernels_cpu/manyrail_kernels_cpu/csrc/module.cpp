// Exposes the kernels through Python's limited API, with pointers passed as integers. Nothing links
// to libtorch, so one build serves every release of Python and of torch.
//
// From Python, a kernel takes a number of threads in place of its `ThreadPool`.
#include <Python.h>

#ifdef __aarch64__
#include <sys/auxv.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <cerrno>
#include <functional>
#include <optional>
#include <tuple>
#include <utility>

#include "amx.h"
#include "kernels.h"

namespace manyrail {
namespace {

// A captured sequence of kernel calls, with their arguments bound: the CPU's analogue of a CUDA
// graph.
using Graph = std::vector<std::function<bool(const ThreadPool&)>>;

thread_local std::optional<Graph> recording;
thread_local bool is_tracing = false;
thread_local std::vector<Trace> traces;  // by thread of the pool

template <class T>
T from_python(PyObject* object) {
  if constexpr (std::is_pointer_v<T>) {
    return static_cast<T>(PyLong_AsVoidPtr(object));
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(PyFloat_AsDouble(object));
  } else {
    return static_cast<T>(PyLong_AsLongLong(object));
  }
}

template <class... Args, std::size_t... I>
std::tuple<Args...> convert([[maybe_unused]] PyObject* const* objects, std::index_sequence<I...>) {
  return {from_python<Args>(objects[I])...};
}

template <class... Args>
std::optional<std::tuple<Args...>> parse(PyObject* const* objects, Py_ssize_t count) {
  if (count != sizeof...(Args)) {
    PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zd", sizeof...(Args), count);
    return {};
  }
  const auto args = convert<Args...>(objects, std::index_sequence_for<Args...>{});
  return PyErr_Occurred() ? std::nullopt : std::optional(args);
}

template <class Work>
PyObject* run_without_gil(int threads, const Work& work) {
  std::atomic<bool> succeeded{true};
  const auto body = [&](const ThreadPool& pool) {
    const amx::ReleaseOnExit release_tiles;
    if (!work(pool)) succeeded = false;
  };
  if (is_tracing && Index(traces.size()) < threads) traces.resize(threads);
  PyThreadState* state = PyEval_SaveThread();
  const bool had_memory = ThreadPool::run(threads, body, is_tracing ? traces.data() : nullptr);
  PyEval_RestoreThread(state);
  return had_memory ? PyBool_FromLong(succeeded) : PyErr_NoMemory();
}

template <class... Args>
PyObject* call(bool (*kernel)(const ThreadPool&, Args...), PyObject* const* objects,
               Py_ssize_t count) {
  const auto parsed = parse<int, Args...>(objects, count);
  if (!parsed) return nullptr;
  const auto bound = [kernel, args = *parsed](const ThreadPool& pool) {
    return std::apply([&](int, Args... each) { return kernel(pool, each...); }, args);
  };
  if (recording) recording->push_back(bound);
  return run_without_gil(std::get<0>(*parsed), bound);
}

template <class... Args>
PyObject* call(Index (*query)(Args...), PyObject* const* objects, Py_ssize_t count) {
  const auto parsed = parse<Args...>(objects, count);
  return parsed ? PyLong_FromLongLong(std::apply(query, *parsed)) : nullptr;
}

template <auto Function>
PyMethodDef method(const char* name) {
  const auto entry = +[](PyObject*, PyObject* const* objects, Py_ssize_t count) {
    return call(Function, objects, count);
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)), METH_FASTCALL,
          nullptr};
}

constexpr const char* kGraphCapsuleName = "manyrail.Graph";

PyObject* start_recording(PyObject*, PyObject*) {
  recording.emplace();
  return Py_NewRef(Py_None);
}

// Returns the kernels that this thread has called since it started recording, or None.
PyObject* stop_recording(PyObject*, PyObject*) {
  std::optional<Graph> graph = std::exchange(recording, std::nullopt);
  if (!graph || graph->empty()) return Py_NewRef(Py_None);
  return PyCapsule_New(new Graph(std::move(*graph)), kGraphCapsuleName, [](PyObject* capsule) {
    delete static_cast<Graph*>(PyCapsule_GetPointer(capsule, kGraphCapsuleName));
  });
}

PyObject* replay(PyObject*, PyObject* args) {
  int threads;
  PyObject* capsule;
  if (!PyArg_ParseTuple(args, "iO", &threads, &capsule)) return nullptr;
  const auto* graph = static_cast<const Graph*>(PyCapsule_GetPointer(capsule, kGraphCapsuleName));
  if (!graph) return nullptr;
  return run_without_gil(threads, [&](const ThreadPool& pool) {
    for (const auto& kernel : *graph) {
      if (&kernel != &graph->front()) {
        pool.barrier();
        pool.trace(Trace::kKernel);
      }
      if (!kernel(pool)) return false;
    }
    return true;
  });
}

PyObject* start_tracing(PyObject*, PyObject*) {
  for (Trace& trace : traces) trace.events.clear();
  is_tracing = true;
  return Py_NewRef(Py_None);
}

// Returns each thread's events since this thread started tracing, as bytes.
PyObject* stop_tracing(PyObject*, PyObject*) {
  is_tracing = false;
  PyObject* list = PyList_New(traces.size());
  for (std::size_t i = 0; list && i < traces.size(); ++i) {
    const auto& events = traces[i].events;
    PyObject* bytes = PyBytes_FromStringAndSize(reinterpret_cast<const char*>(events.data()),
                                                events.size() * sizeof(Trace::Event));
    if (!bytes || PyList_SetItem(list, i, bytes)) Py_CLEAR(list);
  }
  return list;
}

Index has_bfloat_dots() { return kHasBFloatDot; }
Index has_int16_dots() { return kHasInt16Dot; }

// CPU feature checks. Python calls them on the portable build, before it imports any other.

Index runs_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // these imply F16C
#else
  return false;
#endif
}

Index runs_avx512() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

Index runs_avx512_bf16() {
#ifdef __x86_64__
  return runs_avx512() && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Older compilers have no name for these features.
Index runs_amx() {
#ifdef __x86_64__
  if (!runs_avx512_bf16()) return false;  // which implies this leaf of CPUID, and XGETBV
  constexpr unsigned kFeatures = 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, AMX-TILE and AMX-INT8
  constexpr unsigned kSavedState = 1 << 17 | 1 << 18;          // TILECFG and TILEDATA, in XCR0
  unsigned eax, ebx, ecx, edx;
  __cpuid_count(7, 0, eax, ebx, ecx, edx);
  if ((edx & kFeatures) != kFeatures) return false;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  return (eax & kSavedState) == kSavedState;
#else
  return false;
#endif
}

Index is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

Index runs_neon() {
#ifdef __aarch64__
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

PyMethodDef methods[] = {
    method<runs_avx2>("runs_avx2"),
    method<runs_avx512>("runs_avx512"),
    method<runs_avx512_bf16>("runs_avx512_bf16"),
    method<runs_amx>("runs_amx"),
    method<runs_neon>("runs_neon"),
    method<is_amd>("is_amd"),
    method<has_bfloat_dots>("has_bfloat_dots"),
    method<has_int16_dots>("has_int16_dots"),
    method<cache_panel_width>("cache_panel_width"),
    method<packed_bytes>("packed_bytes"),
    method<pack_dense>("pack_dense"),
    method<pack_int16>("pack_int16"),
    method<pack_quantized>("pack_quantized"),
    method<linear>("linear"),
    method<batched_linear>("batched_linear"),
    method<embed>("embed"),
    method<route>("route"),
    method<grouped_route>("grouped_route"),
    method<fused_moe>("fused_moe"),
    method<lora_panel_width>("lora_panel_width"),
    method<apply_lora>("apply_lora"),
    method<norm>("norm"),
    method<gated_norm>("gated_norm"),
    method<activation>("activation"),
    method<rope>("rope"),
    method<multiply_rows>("multiply_rows"),
    method<add_rows>("add_rows"),
    method<touch_blocks>("touch_blocks"),
    method<write_cache>("write_cache"),
    method<attend>("attend"),
    method<attend_encoder>("attend_encoder"),
    method<write_vectors>("write_vectors"),
    method<attend_latent>("attend_latent"),
    method<select_spans>("select_spans"),
    method<state_panel_width>("state_panel_width"),
    method<causal_conv>("causal_conv"),
    method<gated_delta_rule>("gated_delta_rule"),
    method<mamba2_scan>("mamba2_scan"),
    method<gated_pool>("gated_pool"),
    method<read_streams>("read_streams"),
    method<write_streams>("write_streams"),
    method<sample>("sample"),
    method<logprobs>("logprobs"),
    {"start_recording", start_recording, METH_NOARGS, nullptr},
    {"stop_recording", stop_recording, METH_NOARGS, nullptr},
    {"replay", replay, METH_VARARGS, nullptr},
    {"start_tracing", start_tracing, METH_NOARGS, nullptr},
    {"stop_tracing", stop_tracing, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    "manyrail_kernels_cpu",
    nullptr,
    0,
    methods,
    nullptr,
    nullptr,
    nullptr,
    nullptr,
};

}  // namespace
}  // namespace manyrail

// setup.py names the function after the instruction set.
PyMODINIT_FUNC MODULE_INIT() {
  if (manyrail::kHasAmx && !manyrail::amx::request_permission()) {
    return PyErr_Format(PyExc_ImportError, "Linux refused the tile registers (%s)",
                        std::strerror(errno));
  }
  return PyModuleDef_Init(&manyrail::definition);
}
