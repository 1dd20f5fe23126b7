// Operators and random generators. Each operator runs the CPU's kernel, and notes what it reads and writes.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "memory.h"

static const DispatchKeySet KEYS(DispatchKey::PrivateUse1);
template <class T> using Maybe = std::optional<T>;

// Given the same seed, it draws the numbers that the CPU's generator would.
struct DeviceGenerator : GeneratorImpl {
  mutable Generator inner = at::detail::createCPUGenerator(c10::detail::getNonDeterministicRandom());
  DeviceGenerator(DeviceIndex index) : GeneratorImpl(resolved(Device(kPrivateUse1, index)), KEYS) {}
  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed); }
  uint64_t current_seed() const override { return inner.current_seed(); }
  uint64_t seed() override { return inner.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& next) override { inner.unsafeGetGeneratorImpl()->set_state(next); }
  c10::intrusive_ptr<TensorImpl> get_state() const override { return inner.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override {
    auto* twin = new DeviceGenerator(device().index());
    twin->inner = inner.clone();
    return twin;
  }
};

struct Hooks : PrivateUse1HooksInterface {
  std::vector<Generator> generators;
  Hooks() {
    for (int index = 0; index < DEVICES; index++) generators.push_back(getNewGenerator(index));
    RegisterPrivateUse1HooksInterface(this);
  }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return generators.at(index < 0 ? current_device : index);
  }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<DeviceGenerator>(index); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned_block_of(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    DeviceGuard on(storage.device());
    DataPtr data = memory.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};
static Hooks* hooks = new Hooks;

static Tensor on_host(const Tensor& t) {
  if (t.is_cpu()) return t;
  Tensor same = from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(kCPU));
  same._set_conj(t.is_conj()), same._set_neg(t.is_neg());
  return same;
}

static Tensor make(IntArrayRef sizes, Maybe<ScalarType> dtype, Maybe<Layout>, Maybe<Device> device, Maybe<bool> pin,
                   Maybe<MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard on(resolved(device.value_or(kPrivateUse1)));
  return at::detail::empty_generic(sizes, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

static Tensor make_strided(IntArrayRef sizes, IntArrayRef strides, Maybe<ScalarType> dtype, Maybe<Layout>,
                           Maybe<Device> device, Maybe<bool>) {
  DeviceGuard on(resolved(device.value_or(kPrivateUse1)));
  return at::detail::empty_strided_generic(sizes, strides, &memory, KEYS, c10::dtype_or_default(dtype));
}

static const Tensor& set_sizes(const Tensor& t, IntArrayRef sizes, Maybe<MemoryFormat>) {
  if (t.sizes() == sizes) return t;
  t.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t bytes = (t.numel() + t.storage_offset()) * t.itemsize();
  if (bytes > t.storage().nbytes()) hooks->resizePrivateUse1Bytes(t.storage(), bytes);
  return t;
}

static Tensor& set_storage(Tensor& t, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == t.device(), "Attempted to set the storage of a tensor on another device");
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  strides.data() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  impl->set_storage_offset(offset);
  return t;
}

// As on CUDA, the host waits for a copy unless it is non-blocking, and for any into pageable memory.
static Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  Stream stream = current_stream((from.is_cpu() ? to : from).device());
  bool crosses = from.is_cpu() != to.is_cpu();
  char* pinned = crosses ? pinned_block_of((from.is_cpu() ? from : to).const_data_ptr()) : nullptr;
  {
    LOCKED;
    Lane source = lane_of(stream), target = to.is_cpu() ? source : lane_of(current_stream(to.device()));
    std::string name = !crosses ? "copy" : to.is_cpu() ? "download" : "upload";
    clock_of(source).merge(clock_of(target));
    enqueue(stream, name), touch(from, false, stream, name), touch(to, true, stream, name);
    clock_of(target).merge(clock_of(source));
    if (pinned) unguard(pinned);
  }
  on_host(to).copy_(on_host(from));
  if (crosses && (!non_blocking || (to.is_cpu() && !pinned))) Guard().synchronizeStream(stream);
  LOCKED;
  if (pinned) guard(pinned);
  return to;
}

template <class F> static IValue map_tensors(const IValue& value, const F& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t i = 0; i < items.size(); i++) items.set(i, map_tensors(items.get(i), function));
  return items;
}

// Lends the CPU's kernels another generator's state.
struct Drawing {
  Generator borrowed, host = at::detail::getDefaultCPUGenerator();
  Drawing(const Generator& from) : borrowed(from) { swap(); }
  ~Drawing() { swap(); }
  void swap() {
    Tensor theirs = borrowed.get_state();
    borrowed.set_state(host.get_state()), host.set_state(theirs);
  }
};

static void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> WAITING = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select"};
  auto& schema = op.schema();
  auto& name = schema.name();
  auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  Maybe<Device> device;
  Maybe<Generator> generator;
  std::vector<std::tuple<Tensor, Tensor, bool>> operands;  // on the device, on the host, and whether it is written
  for (size_t i = 0; i < arguments.size(); i++) {
    auto* alias = schema.arguments()[i].alias_info();
    bool writes = alias && alias->isWrite();
    if (arguments[i].isGenerator()) generator = std::exchange(arguments[i], IValue()).toGenerator();
    if (arguments[i].isDevice()) device = resolved(std::exchange(arguments[i], Device(kCPU)).toDevice());
    stack->push_back(map_tensors(arguments[i], [&](const Tensor& t) {
      if (t.is_cpu() && ((!t.dim() && !writes) || (i && name.find("index") != std::string::npos))) return t;
      TORCH_CHECK(!t.is_cpu() && t.device() == device.value_or(t.device()), "Expected all tensors to be on the same device, in ", name);
      device = t.device();
      Tensor twin = t.numel() ? on_host(t) : at::empty(t.sizes(), t.options().device(kCPU));  // which may be resized
      return std::get<1>(operands.emplace_back(t, twin, writes));
    }));
  }
  TORCH_CHECK(!generator || generator->device().is_privateuseone(), "Expected a 'sim' device type for generator");
  Stream stream = current_stream(device.value_or(kPrivateUse1));
  {
    Maybe<Drawing> drawing;
    if (op.hasTag(Tag::nondeterministic_seeded)) drawing.emplace(generator.value_or(hooks->getDefaultGenerator(stream.device_index())));
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  enqueue(stream, name);
  for (auto& [t, twin, writes] : operands) {
    if (t.sizes() != twin.sizes()) on_host(set_sizes(t, twin.sizes(), {})).copy_(twin);
    touch(t, writes, stream, name);
  }
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); result++)
    *result = map_tensors(*result, [&](const Tensor& made) {
      for (auto& [t, twin, writes] : operands)
        if (made.is_same(twin)) return t;
      Tensor moved = at::empty_like(made, made.options().device(stream.device()));
      on_host(moved).copy_(made), touch(moved, true, stream, name);
      return moved;
    });
  if (WAITING.count(name)) Guard().synchronizeStream(stream);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", make);
  m.impl("empty_strided", make_strided);
  m.impl("resize_", set_sizes);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("unfold", native::unfold);
  m.impl("_copy_from", copy_from);
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });  // as on CUDA
  m.impl("is_set_to", native::is_set_to);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Tensor", native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("record_stream", [](Tensor& t, Stream on) { Guard().recordDataPtrOnStream(t.storage().data_ptr(), on); });
}

// torch 2.9 gives a custom device no autograd fallback, so a kernel that replaces a composite one says so itself.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
}

// `copy_from` resolves these bits itself.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }
