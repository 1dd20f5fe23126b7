// Collectives that behave as NCCL's. The bytes travel over gloo.
//
// A communicator has a stream of its own, which starts behind the calling stream, and `wait` puts the
// calling stream behind it. If a peer dies, nothing raises: the collective stays on its stream, and whoever
// waits for the device waits with it, until the communicator is aborted.
#pragma once
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

struct Communicator {
  Stream stream;
  std::atomic<bool> aborted = false;
};
static auto& communicators = *new std::map<std::string, Communicator*>;  // by the group's name
static auto& launches = *new std::vector<std::tuple<std::string, std::string, int64_t>>;

struct Collective : c10d::Work {
  Communicator* communicator;
  Clock end;
  c10::intrusive_ptr<c10d::Work> transfer;
  std::vector<std::pair<Tensor, Tensor>> results;  // on the device, and on the host
  std::vector<Tensor> held;
  int64_t divisor = 1;

  ~Collective() override {  // NCCL keeps the tensors of a collective that nobody waits for.
    for (auto& tensor : held) tensor.record_stream(communicator->stream);
  }

  bool isCompleted() override { return communicator->aborted || (transfer->isCompleted() && !transfer->exception()); }

  bool wait(std::chrono::milliseconds) override {
    auto hopeless = [&] { LOCKED; return communicator->aborted || !state.stuck.empty(); };
    while (!transfer->isCompleted() && !hopeless()) try {
      transfer->wait(std::chrono::milliseconds(100));
    } catch (const std::exception&) {
    }
    bool arrived = transfer->isCompleted() && !transfer->exception();
    for (auto& [tensor, result] : std::exchange(results, {}))
      if (arrived) on_host(tensor).copy_(divisor > 1 ? result / divisor : result);
    {
      LOCKED;
      Lane lane = lane_of(communicator->stream);
      if (!arrived && !communicator->aborted) state.stuck.emplace(lane, end[lane]);
      clock_of(lane_of(current_stream(communicator->stream.device()))).merge(end);
    }
    held.clear();
    return true;
  }
};

static void abort_communicator(std::string name) {
  LOCKED;
  if (auto found = communicators.find(name); found != communicators.end()) {
    found->second->aborted = true;
    state.stuck.erase(lane_of(found->second->stream));
  }
}

static Communicator* start_behind_caller(const std::string& group, Device device) {
  static const char* variable = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");  // NCCL too reads it only once
  static const bool ordered_by_launch = variable && std::string(variable) == "1";
  LOCKED;
  Communicator*& mine = communicators[group];
  if (!mine) mine = new Communicator{Guard().getNewStream(device, 0)};
  TORCH_CHECK_WITH(DistBackendError, !mine->aborted, "NCCL communicator was aborted");
  TORCH_CHECK(mine->stream.device() == device, "The communicator is on ", mine->stream.device(), ", not ", device);
  Clock& now = clock_of(lane_of(mine->stream));
  now.merge(clock_of(lane_of(current_stream(device))));
  for (auto& [name, other] : communicators)
    if (Lane lane = lane_of(other->stream); !ordered_by_launch && now[lane] < state.streams[lane][lane])
      state.hazards.push_back("collectives of two communicators are in flight, and nothing orders them");
  return mine;
}

static void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  size_t height = stack->size();
  auto group = arguments[*schema.argumentIndexWithName("process_group")].toCustomClass<c10d::ProcessGroup>();
  auto over_gloo = c10::make_intrusive<c10d::ProcessGroup>(group->getStore(), group->getRank(), group->getSize());
  over_gloo->setBackend(kCPU, c10d::ProcessGroup::GLOO, group->getBackend(kPrivateUse1));
  auto work = c10::make_intrusive<Collective>();
  std::string name = schema.name().substr(strlen("c10d::"));
  std::vector<std::pair<Tensor, bool>> operands;

  auto staged = [&](const IValue& value, bool written) {
    return map_tensors(value, [&](const Tensor& tensor) {
      TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
      Tensor twin = on_host(tensor).clone();
      operands.emplace_back(tensor, written);
      if (written) work->results.emplace_back(tensor, twin);
      return twin;
    });
  };
  for (size_t i = 0; i < arguments.size(); i++) {  // Each of these operators writes its first argument.
    auto& formal = schema.arguments()[i].name();
    if (formal == "reduce_op" && *arguments[i].toCustomClass<c10d::ReduceOp>() == c10d::ReduceOp::AVG) {
      name += " AVG", work->divisor = group->getSize();
      stack->emplace_back(c10::make_intrusive<c10d::ReduceOp>(c10d::ReduceOp::SUM));
    } else {
      stack->push_back(formal == "process_group" ? IValue(over_gloo) : staged(arguments[i], i == 0));
    }
  }
  {
    LOCKED;
    work->communicator = start_behind_caller(group->getGroupName(), operands.at(0).first.device());
    for (auto& [tensor, written] : operands) work->held.push_back(tensor);
    Stream stream = work->communicator->stream;
    enqueue(stream, name);
    int64_t bytes = 0;
    for (auto& [tensor, written] : operands) touch(tensor, written, stream, name), bytes += written * tensor.nbytes();
    work->end = clock_of(lane_of(stream));
    if (state.tracing) launches.emplace_back(name, group->getGroupName(), bytes);
  }
  if (name.find("_reduce_scatter_base_") == 0) {  // gloo's own can't be asked whether it has ended.
    std::vector<Tensor> sums{stack->at(height + 1).toTensor()};
    auto options = c10d::AllreduceOptions{*stack->at(height + 3).toCustomClass<c10d::ReduceOp>()};
    work->transfer = over_gloo->allreduce(sums, options);
    auto& [out, twin] = work->results[0];
    twin = sums[0].view({group->getSize(), -1})[group->getRank()].view(out.sizes());
  } else if (name.find("reduce_scatter_tensor_coalesced_") == 0) {
    auto sums = stack->at(height + 1).toTensorVector();
    c10d::AllreduceCoalescedOptions options;
    options.reduceOp = *stack->at(height + 3).toCustomClass<c10d::ReduceOp>();
    work->transfer = over_gloo->allreduce_coalesced(sums, options);
    for (size_t i = 0; i < sums.size(); i++) {
      auto& [out, twin] = work->results[i];
      twin = sums[i].view({group->getSize(), -1})[group->getRank()].view(out.sizes());
    }
  } else {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    work->transfer = stack->back().toCustomClass<c10d::Work>();
  }
  stack->resize(height);
  if (schema.returns().size() == 2) stack->push_back(arguments[0]);
  stack->push_back(c10::intrusive_ptr<c10d::Work>(work));
}

static const auto COLLECTIVES = {
    "allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "alltoall_", "alltoall_base_",
    "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_", "barrier"};

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, m) {
  struct : c10::WarningHandler { void process(const c10::Warning&) override {} } ignore;
  c10::WarningUtils::WarningHandlerGuard replacing_torchs_kernels(&ignore);
  for (auto name : COLLECTIVES) m.impl(name, torch::CppFunction::makeFromBoxedFunction<&launch>());
}

TORCH_LIBRARY_IMPL(c10d, AutogradPrivateUse1, m) {  // torch 2.9 has no default for this key.
  for (auto name : COLLECTIVES) m.impl(name, torch::CppFunction::makeFallthrough());
}
