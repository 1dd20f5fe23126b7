// An accelerator on host memory, for torch's PrivateUse1 slot, and what Python can ask it.
//
// torch treats it as a real one: autograd gives each device a thread, and mixed devices are refused.
#include "collectives.h"

template <class T> static T take(T& value) {
  LOCKED;
  return std::exchange(value, {});
}

template <class Tuple> static c10::impl::GenericList rows(const std::vector<Tuple>& tuples) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (auto& tuple : tuples) list.push_back(IValue(tuple));
  return list;
}

TORCH_LIBRARY(sim, m) {
  m.def("take_hazards", [] { return take(state.hazards); });
  m.def("take_syncs", [] { return take(state.syncs); });
  m.def("take_devices_used", [] {
    auto used = take(state.devices_used);
    return std::vector<int64_t>(used.begin(), used.end());
  });
  m.def("set_tracing", [](bool on) { LOCKED; state.tracing = on; });
  m.def("take_launches() -> Any[]", [] { return rows(take(launches)); });
  m.def("take_trace() -> Any[]", [] {
    std::vector<std::tuple<std::string, int64_t, std::vector<int64_t>>> plain;
    for (auto& [name, lane, clock] : take(state.trace)) plain.emplace_back(name, lane, clock);
    return rows(plain);
  });
  m.def("live_bytes", [](int64_t device) { return usage[device].live; });
  m.def("peak_bytes", [](int64_t device) { return usage[device].peak; });
  m.def("reset_peak", [](int64_t device) { usage[device].peak = usage[device].live; });
  m.def("set_capacity", [](int64_t device, int64_t bytes) { usage[device].capacity = bytes; });
  m.def("allocations", [](int64_t device) { return usage[device].allocations; });
  m.def("fail_allocation", [](int64_t device, int64_t number) { usage[device].failing = number; });
  m.def("generator", [](int64_t device) { return hooks->getDefaultGenerator(device); });
  m.def("abort", abort_communicator);
}

// torch has stubs for these, which keep them from the fallback.
static void convolve(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  bool backward = op.schema().name().find("backward") != std::string::npos;
  if (backward) {  // The CPU's operator also takes the bias's shape, before the last seven arguments.
    int64_t channels = (stack->end() - 10)->toTensor().size(1);
    stack->insert(stack->end() - 7, std::vector{channels});
  }
  run_on_host(c10::Dispatcher::singleton().findSchemaOrThrow(backward ? "aten::convolution_backward" : "aten::convolution", ""), stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (auto name : {"convolution_overrideable", "convolution_backward_overrideable"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&convolve>());
}
