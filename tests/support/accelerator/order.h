// Streams, events, and the order that they give to accesses.
//
// Kernels run at once, on the CPU. Each stream has a vector clock, so an access that no event orders is
// reported as a hazard, although it does no harm here.
#pragma once
#include <ATen/core/Tensor.h>

#include <chrono>
#include <map>
#include <mutex>
#include <set>
#include <thread>

using namespace at;

constexpr int DEVICES = 8;
using Lane = int64_t;  // a stream's number, unique among all devices

struct Clock : std::vector<int64_t> {
  int64_t& operator[](Lane lane) {
    if (lane >= (Lane)size()) resize(lane + 1);
    return at(lane);
  }
  void merge(const Clock& other) {
    if (other.size() > size()) resize(other.size());
    std::transform(other.begin(), other.end(), begin(), begin(), [](auto a, auto b) { return std::max(a, b); });
  }
  bool covers(const Clock& other) {
    for (size_t lane = 0; lane < other.size(); lane++)
      if ((*this)[lane] < other.at(lane)) return false;
    return true;
  }
};

// Kernels run at once and a wait for a collective holds the host, so the host's time is the stream's too.
struct Mark : Clock {
  bool timed;
  std::chrono::steady_clock::time_point at = std::chrono::steady_clock::now();
};

struct Access {
  Lane lane;
  bool writes;
  char *begin, *end;
  auto tie() const { return std::tie(lane, writes, begin, end); }
  bool operator<(const Access& other) const { return tie() < other.tie(); }
};

struct Block {
  size_t bytes;
  int device;               // -1 for pinned host memory
  Lane home;                // the stream that allocated it
  std::set<Lane> recorded;  // by record_stream
  std::map<Access, int64_t> accesses;
};

struct State {
  std::recursive_mutex lock;
  std::map<Lane, Clock> streams;
  Clock host;
  std::map<char*, Block> blocks;
  std::map<Lane, int64_t> stuck;  // a communicator's stream, from the time of a collective that can't end
  std::vector<std::string> hazards;
  std::set<int64_t> devices_used;
  int64_t syncs = 0;
  Lane made = DEVICES;
  bool tracing = false;
  std::vector<std::tuple<std::string, Lane, Clock>> trace;
};
static State& state = *new State;  // never destroyed: tensors may outlive it
#define LOCKED std::lock_guard<std::recursive_mutex> held(state.lock)

static thread_local DeviceIndex current_device = 0;
static thread_local StreamId current_streams[DEVICES] = {};

static Device resolved(Device device) {
  TORCH_CHECK(device.index() < DEVICES, "invalid device ordinal");
  return Device(kPrivateUse1, device.has_index() ? device.index() : current_device);
}
static Stream current_stream(Device device) {
  return Stream(Stream::UNSAFE, resolved(device), current_streams[resolved(device).index()]);
}
static Lane lane_of(Stream stream) { return stream.id() ? stream.id() : stream.device_index(); }

static Clock& clock_of(Lane lane) {
  state.streams[lane].merge(state.host);
  return state.streams[lane];
}

// Queues one piece of work, and returns its time on the stream.
static int64_t enqueue(Stream stream, const std::string& name) {
  LOCKED;
  Lane lane = lane_of(stream);
  int64_t time = ++clock_of(lane)[lane];
  state.devices_used.insert(stream.device_index());
  if (state.tracing) state.trace.emplace_back(name, lane, state.streams[lane]);
  return time;
}

static Block* block_at(const void* address) {
  auto after = state.blocks.upper_bound((char*)address);
  if (after == state.blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return address < start + block.bytes ? &block : nullptr;
}

// Notes an access by the stream's latest piece of work.
static void touch(const Tensor& tensor, bool writes, Stream stream, const std::string& name) {
  if (!tensor.defined() || !tensor.has_storage() || !tensor.numel()) return;
  LOCKED;
  char* begin = (char*)tensor.const_data_ptr();
  Block* block = block_at(begin);
  if (!block) return;
  int64_t span = 1;
  for (int d = 0; d < tensor.dim(); d++) span += (tensor.size(d) - 1) * tensor.stride(d);
  Access mine{lane_of(stream), writes, begin, begin + span * tensor.itemsize()};
  Clock& now = state.streams[mine.lane];
  for (auto& [other, time] : block->accesses)
    if (now[other.lane] < time && (writes || other.writes) && other.begin < mine.end && mine.begin < other.end)
      state.hazards.push_back(c10::str(name, " on stream ", mine.lane, writes ? " writes " : " reads ", tensor.sizes(),
                                       ", which stream ", other.lane, " may still be ", other.writes ? "writing" : "reading"));
  block->accesses[mine] = now[mine.lane];
}

static void host_has_advanced();

// Whether the work up to `clock` can end. If so the host now knows that it has.
static bool has_ended(Clock clock) {
  LOCKED;
  for (auto [lane, time] : state.stuck)
    if (clock[lane] >= time) return false;
  state.host.merge(clock);
  host_has_advanced();
  return true;
}

static Clock copy_of_clock(Stream stream) {
  LOCKED;
  return clock_of(lane_of(stream));
}

static void host_waits_for(const Clock& clock) {
  while (!has_ended(clock)) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  LOCKED;
  state.syncs++;
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kPrivateUse1; }
  Device getDevice() const override { return Device(kPrivateUse1, current_device); }
  Device exchangeDevice(Device next) const override {
    return Device(kPrivateUse1, std::exchange(current_device, resolved(next).index()));
  }
  void setDevice(Device next) const override { exchangeDevice(next); }
  void uncheckedSetDevice(Device next) const noexcept override { exchangeDevice(next); }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, resolved(device)); }
  Stream getNewStream(Device device, int) const override {
    LOCKED;
    return Stream(Stream::UNSAFE, resolved(device), state.made++);
  }
  Stream exchangeStream(Stream next) const override {
    return Stream(Stream::UNSAFE, next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void record(void** event, const Stream& on, const DeviceIndex device, const c10::EventFlag flag) const override {
    TORCH_CHECK(device < 0 || device == on.device_index(), "The event's device is not that of the stream.");
    LOCKED;
    delete (Mark*)std::exchange(*event, new Mark{clock_of(lane_of(on)), flag == c10::EventFlag::BACKEND_DEFAULT});
  }
  void block(void* event, const Stream& on) const override {
    LOCKED;
    if (event) clock_of(lane_of(on)).merge(*(Mark*)event);
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete (Mark*)event; }
  bool queryEvent(void* event) const override {
    LOCKED;
    return !event || has_ended(*(Mark*)event);
  }
  bool queryStream(const Stream& on) const override { return has_ended(copy_of_clock(on)); }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(Clock(*(Mark*)event));
  }
  double elapsedTime(void* first, void* second, const DeviceIndex) const override {
    LOCKED;
    auto &start = *(Mark*)first, &end = *(Mark*)second;
    TORCH_CHECK(start.timed && end.timed, "Both events must be made with enable_timing.");
    TORCH_CHECK(state.host.covers(start) && state.host.covers(end), "Both events must be completed.");
    return std::chrono::duration<double, std::milli>(end.at - start.at).count();
  }
  void synchronizeStream(const Stream& on) const override { host_waits_for(copy_of_clock(on)); }
  void synchronizeDevice(const DeviceIndex) const override {
    Clock all;
    {
      LOCKED;
      for (auto& [lane, clock] : state.streams) all.merge(clock);
    }
    host_waits_for(all);
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& on) const override {
    LOCKED;
    if (Block* block = block_at(data.get())) block->recorded.insert(lane_of(on));
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
