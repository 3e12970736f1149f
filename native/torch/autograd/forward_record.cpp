#include "autograd/forward_record.h"

#include <ATen/SavedTensorHooks.h>

#include "ops/checks.h"
#include "ops/device_kernel.h"

namespace flashloss::autograd {
namespace {

void delete_record(void* record) { delete static_cast<ForwardRecord*>(record); }

void end_lease(void* carrier) {
  const std::unique_ptr<at::Tensor> owned(static_cast<at::Tensor*>(carrier));
  ForwardRecord::in(*owned)->release_early_work();
}

// An empty tensor, made by hand so that no dispatch mode sees it.
at::Tensor owner_of(void* object, c10::DeleterFnPtr deleter, c10::Device device) {
  return at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), 0,
                   c10::DataPtr(nullptr, object, deleter, device)),
      c10::DispatchKeySet(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
      caffe2::TypeMeta::Make<uint8_t>());
}

// By address, since a round trip through NumPy or DLPack gives the same memory another storage.
bool holds(const c10::StorageImpl& storage, const at::Tensor& tensor) {
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  return address(tensor.const_data_ptr()) - address(storage.data()) < storage.nbytes();
}

void check_unwritten(bool is_unwritten, const char* name) {
  TORCH_CHECK(
      is_unwritten, "flashloss: the loss's ", name,
      " has been modified by an inplace operation, but the backward needs its values. "
      "Compute a new tensor instead (z = z / 4 in place of z /= 4), or give the loss a clone");
}

}  // namespace

ForwardRecord::ForwardRecord(c10::Device device)
    : device_(device),
      capture_(capture_id(device)),
      under_hooks_(at::SavedTensorDefaultHooks::get_hooks().has_value()) {}

at::Tensor ForwardRecord::make(const Members& members, c10::Device device, EarlyWork early) {
  auto* const record = new ForwardRecord(device);
  const at::Tensor carrier = owner_of(record, delete_record, device);
  record->early_ = std::move(early);
  for (size_t place = 0; place < members.tensors.size(); ++place) {
    const auto& [name, tensor] = members.tensors[place];
    if (!tensor->defined() || !is_ordinary(*tensor) || tensor->is_inference()) continue;
    const c10::VariableVersion& counter = tensor->unsafeGetTensorImpl()->version_counter();
    record->witnesses_.push_back(
        {name, place, counter, counter.current_version(), tensor->storage().getWeakStorageImpl(),
         at::DimVector(tensor->sizes()), tensor->scalar_type(), tensor->device()});
  }
  return carrier;
}

at::Tensor ForwardRecord::lease(const at::Tensor& carrier) {
  return owner_of(new at::Tensor(carrier), end_lease, carrier.device());
}

ForwardRecord* ForwardRecord::in(const at::Tensor& carrier) {
  if (!is_ordinary(carrier)) return nullptr;
  return carrier.storage().data_ptr().cast_context<ForwardRecord>(delete_record);
}

void ForwardRecord::check_before_unpacking() const {
  if (under_hooks_) return;
  for (const Witness& witness : witnesses_) check_unwritten(!witness.was_written(), witness.name);
}

void ForwardRecord::check(const Members& members,
                          c10::function_ref<bool(const at::Tensor&)> read) const {
  TORCH_CHECK(
      !overwritten_,
      "flashloss: an earlier backward of this loss wrote its gradient over a saved tensor, as "
      "inplace_backward and l1_loss do. Compute the loss again, or pass retain_graph=True to that "
      "backward");
  for (const Witness& witness : witnesses_) {
    const at::Tensor& tensor = *members.tensors[witness.place].tensor;
    TORCH_CHECK(tensor.defined() &&
                    tensor.sym_sizes() == c10::fromIntArrayRefUnchecked(witness.sizes) &&
                    tensor.scalar_type() == witness.dtype && tensor.device() == witness.device,
                "flashloss: the loss's ", witness.name, " had shape ", witness.sizes, " and dtype ",
                witness.dtype, " on ", witness.device,
                ", but its shape or storage has been changed in place before the backward. Give "
                "the loss a clone, or let a saved-tensor hook give back what it was given");
    if (!is_ordinary(tensor) || !read(tensor)) continue;
    ops::check_storage(witness.name, tensor);
    // A hook may have kept a copy, which a later write to the original does not reach.
    const auto original = witness.storage.lock();
    const bool is_original = original && holds(*original, tensor);
    const bool is_as_written = !tensor.is_inference() && tensor._version() > witness.version;
    check_unwritten(!witness.was_written() || !(is_original || is_as_written), witness.name);
  }
}

bool ForwardRecord::always_runs_with_forward() const { return capture_id(device_) == capture_; }

bool ForwardRecord::claim_early_work() {
  if (!always_runs_with_forward()) return false;
  release_early_work();
  return true;
}

bool ForwardRecord::claim_to_overwrite(const at::Tensor& saved) {
  // A version bump would not protect other holders: checkpointing and hooks pass it by.
  overwritten_ = !is_shared_ && saved.storage().use_count() == 1 && saved.storage().resizable() &&
                 saved.is_non_overlapping_and_dense() && always_runs_with_forward();
  return overwritten_;
}

}  // namespace flashloss::autograd
