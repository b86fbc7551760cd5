// One kernel for every operator: it checks devices and types as a real device would, and calls the CPU's kernel.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "backend.h"

namespace standin {
using at::Tensor;
using torch::jit::Stack;

// What is particular to an operator. operators.py has the same numbers, and says which operator has which.
enum Trait { AS_IS = 1, WAITS = 2, COPIES = 4, INDEXES = 8, EMPTY = 16, NO_BF16 = 32, SOFTMAX = 64, RANDOM = 128 };

Tensor view_of(const Tensor& shape, Storage storage) {
  auto key = computeDispatchKey(std::nullopt, kStrided, storage.device());
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), shape.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(shape.sizes(), shape.strides(), shape.storage_offset());
  view._set_conj(shape.is_conj());
  view._set_neg(shape.is_neg());
  return view;
}

Storage host_storage(const Storage& storage) {
  DataPtr data(storage.mutable_data(), new Storage(storage), [](void* own) { delete static_cast<Storage*>(own); }, kCPU);
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), GetDefaultCPUAllocator(), true);
}

Storage device_storage(const Storage& storage, int64_t counted) {
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), on_device(storage, counted), device_memory, true);
}

void check_type(const Tensor& tensor) {
  auto type = tensor.scalar_type();
  TORCH_CHECK_TYPE(!device.is_mps() || !(type == kDouble || type == kComplexDouble || isFloat8Type(type)),
                   "MPS does not support ", type, ".");
}

// The device's tensors in one call, each with the CPU tensor over the same memory.
struct Views {
  SmallVector<std::pair<Tensor, Tensor>, 6> pairs;

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined() || tensor.is_cpu()) return tensor;
    check_type(tensor);
    Storage storage;
    for (auto& [own, host] : pairs) {
      if (own.is_same(tensor)) return host;
      if (own.is_alias_of(tensor)) storage = host.storage();
    }
    return pairs.emplace_back(tensor, view_of(tensor, storage ? storage : host_storage(tensor.storage()))).second;
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    check_type(tensor);
    for (auto& [own, host] : pairs)
      if (host.is_same(tensor)) return own;
    for (auto& [own, host] : pairs)
      if (host.is_alias_of(tensor)) return view_of(tensor, own.storage());
    check_room(tensor.storage().nbytes());
    return view_of(tensor, device_storage(tensor.storage(), tensor.storage().nbytes()));
  }

  // A kernel may resize its `out`.
  void follow_resizing() {
    for (auto& [own, host] : pairs) {
      if (size_t bytes = host.storage().nbytes(); host.storage().data() != own.storage().data()) {
        own.storage().set_data_ptr_noswap(on_device(host.storage(), bytes));
        own.storage().set_nbytes(bytes);
      }
      if (own.sizes() != host.sizes() || own.strides() != host.strides())
        own.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }
};

IValue mapped(const IValue& value, function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, change));
  return list;
}

bool is_mask(const Tensor& index) { return index.scalar_type() == kBool || index.scalar_type() == kByte; }

void before_copy(IValue* arguments) {
  Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  if (to.is_cpu() == from.is_cpu() || !to.numel()) return;
  const Tensor& host = to.is_cpu() ? to : from;
  // Memory with gaps goes through a temporary on the host, which is not pinned.
  bool is_direct = host.is_non_overlapping_and_dense();
  if (!arguments[2].toBool() || !is_direct || !PinnedMemory::holds(host.const_data_ptr()))
    host_waits(to.is_cpu() ? "a copy to the host" : "a copy to the device");
  // pytorch/pytorch#194344: a cast on the way to the host reads from the wrong place if the source has an offset.
  if (device.is_mps() && to.is_cpu() && to.dtype() != from.dtype() && from.storage_offset()) {
    arguments[1] = from = view_of(from, from.storage());
    from.unsafeGetTensorImpl()->set_storage_offset(0);
  }
}

void before_indexing(ArrayRef<IValue> arguments) {
  TORCH_CHECK(!arguments[0].toTensor().is_cpu(), "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
  bool has_value = arguments.size() > 2 && arguments[2].isTensor() && arguments[2].toTensor().is_cpu();
  TORCH_CHECK(!has_value || !arguments[2].toTensor().dim(), "Expected all tensors to be on the same device, but the values are on cpu");
  SmallVector<Tensor, 4> indices;
  mapped(arguments[1], [&](const Tensor& index) { return index.defined() ? indices.emplace_back(index) : index; });
  if (has_value && indices.size() == 1 && is_mask(indices[0]) && !indices[0].is_cpu()) return;  // It becomes masked_fill_.
  if (has_value) host_waits("a copy of an indexed value to the device");
  for (auto& index : indices)
    if (index.is_cpu() || is_mask(index)) host_waits(index.is_cpu() ? "a copy of indices to the device" : "indexing by a mask");
}

// Only CUDA's kernels take fp16 to fp32 and back by themselves. Autograd narrows the gradient for us.
void before_softmax(IValue* arguments) {
  if (!arguments[2].isBool())
    arguments[3] = arguments[0].toTensor().scalar_type();
  else if (std::exchange(arguments[2], false).toBool())
    arguments[0] = arguments[0].toTensor().to(kFloat);
}

// For the length of a call, the CPU's generator has the state of the device's.
struct LentState {
  at::Generator own, host = at::detail::getDefaultCPUGenerator();
  Tensor before = host.get_state();
  explicit LentState(at::Generator generator) : own(std::move(generator)) { host.set_state(own.get_state()); }
  ~LentState() { own.set_state(host.get_state()), host.set_state(before); }
};

struct Kernel : OperatorKernel {
  int traits;
  explicit Kernel(int traits) : traits(traits) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    const auto& schema = op.schema();
    const char* name = schema.name().c_str();
    impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    if (traits & AS_IS) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);

    size_t count = schema.arguments().size();
    IValue* arguments = &*(stack->end() - count);
    if (traits & WAITS) host_waits(name);
    if (traits & COPIES) before_copy(arguments);
    if (traits & INDEXES) before_indexing(ArrayRef<IValue>(arguments, count));
    if (traits & SOFTMAX) before_softmax(arguments);
    if (traits & EMPTY) check_room(multiply_integers(arguments[0].toDimVector()));

    Views views;
    at::Generator generator = *default_generator;
    for (size_t at = 0; at < count; at++) {
      const auto& declared = schema.arguments()[at];
      IValue& argument = arguments[at];
      if (argument.isDevice()) argument = Device(kCPU);
      if (argument.isGenerator()) generator = std::exchange(argument, IValue()).toGenerator();
      argument = mapped(argument, [&](const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        bool is_scalar = !tensor.dim() && !(declared.alias_info() && declared.alias_info()->isWrite());
        TORCH_CHECK(!tensor.is_cpu() || is_scalar || traits & (COPIES | INDEXES), "Expected all tensors to be on the same device, but `",
                    declared.name(), "` of ", name, " is on cpu and others are on ", device, ".");
        TORCH_CHECK(!(traits & NO_BF16) || tensor.scalar_type() != kBFloat16, "This device has no BFloat16 for ", name, ".");
        return views.to_host(tensor);
      });
    }
    TORCH_CHECK(generator.device().type() == device.type(), "Expected a generator on ", device, " but found ", generator.device());
    std::optional<LentState> lent;
    if (traits & RANDOM) lent.emplace(generator);

    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    views.follow_resizing();
    if (traits & COPIES && views.pairs.size() && !stack->back().toTensor().is_same(views.pairs[0].second)) return;
    for (auto result = stack->end() - schema.returns().size(); result != stack->end(); result++)
      *result = mapped(*result, [&](const Tensor& tensor) {
        // All ones is NaN in every floating type, so that a read of memory that was never written shows.
        if (traits & EMPTY && tensor.numel()) std::memset(tensor.mutable_data_ptr(), 0xFF, tensor.storage().nbytes());
        return views.to_device(tensor);
      });
  }
};

void on_host(const OperatorHandle&, Stack* stack) { stack->back() = Views().to_host(stack->back().toTensor()); }

void as_device(const OperatorHandle&, Stack* stack) {
  Tensor tensor = stack->back().toTensor();
  stack->back() = view_of(tensor, device_storage(tensor.storage(), 0));
}

extern "C" {
// torch looks for a backend's hooks only once, so this comes before its import.
void become(bool is_mps, int64_t memory, void (*on_wait)(const char*)) {
  device = Device(is_mps ? kMPS : kCUDA, 0), capacity = memory, host_waits = on_wait;
  default_generator = new at::Generator(at::make_generator<DeviceGenerator>());
  impl::registerDeviceGuard(device.type(), new Guard);
  SetAllocator(device.type(), device_memory);
  if (is_mps)
    at::MPSHooksRegistry()->Register("MPSHooks", [] { return std::make_unique<MpsHooks>(); });
  else
    at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<CudaHooks>(); });
  auto* own = new torch::Library(torch::Library::DEF, "standin", std::nullopt, __FILE__, __LINE__);
  own->def("on_host(Tensor tensor) -> Tensor", torch::CppFunction::makeFromBoxedFunction<on_host>());
  own->def("on_device(Tensor tensor) -> Tensor", torch::CppFunction::makeFromBoxedFunction<as_device>());
}

void serve(const char* space, const char* name, int traits) {
  auto key = device.is_mps() ? DispatchKey::MPS : DispatchKey::CUDA;
  auto* library = new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(traits)));
}

// Python cannot wrap a generator that C++ made, so it makes the default one and hands it over.
void set_default_generator(GeneratorImpl* own) { *default_generator = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(own)); }
void set_capacity(int64_t bytes) { capacity = bytes; }
void reset_peak() { peak = allocated.load(); }
int64_t allocated_bytes() { return allocated; }
int64_t peak_bytes() { return peak; }
int64_t all_pinned_bytes() { return pinned_bytes; }
bool pin(const void* start, size_t bytes) { return PinnedMemory::pin(start, bytes); }
bool unpin(const void* start) { return PinnedMemory::unpin(start); }
}
}  // namespace standin
