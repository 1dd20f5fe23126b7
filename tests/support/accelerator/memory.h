// Device memory with the rules of CUDA's caching allocator, and pinned host memory.
#pragma once
#include <signal.h>
#include <sys/mman.h>

#include <cstring>

#include "order.h"

// As on CUDA, a freed block may go at once to the next allocation on the stream that it came from. After
// record_stream it stays taken until the host knows that the other streams are done with it.

struct Usage {
  int64_t live = 0, peak = 0, capacity = INT64_MAX;
  int64_t allocations = 0, failing = -1;  // how many there have been, and the number of one that is to fail
  std::vector<std::pair<Clock, size_t>> lingering;
};
static Usage* usage = new Usage[DEVICES];
static auto& freed = *new std::map<Lane, Clock>;  // the uses that a stream's next allocation must come after

static void release(void* data) {
  LOCKED;
  Block& block = state.blocks.at((char*)data);
  Clock elsewhere;
  for (auto& [access, time] : block.accesses) {
    int64_t& latest = (block.recorded.count(access.lane) && access.lane != block.home ? elsewhere : freed[block.home])[access.lane];
    latest = std::max(latest, time);
  }
  if (state.host.covers(elsewhere))
    usage[block.device].live -= block.bytes;
  else
    usage[block.device].lingering.emplace_back(elsewhere, block.bytes);
  state.blocks.erase((char*)data);
  free(data);
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    Stream stream = current_stream(kPrivateUse1);
    if (!bytes) return {nullptr, stream.device()};
    LOCKED;
    Usage& used = usage[current_device];
    bool fits = used.allocations++ != used.failing && used.live + int64_t(bytes) <= used.capacity;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "The simulated device is out of memory. Tried to allocate ", bytes, " bytes.");
    Lane lane = lane_of(stream);
    if (!clock_of(lane).covers(std::exchange(freed[lane], {})))
      state.hazards.push_back(c10::str("stream ", lane, " may reuse freed memory that another stream still uses"));
    void* data = aligned_alloc(512, (bytes + 511) / 512 * 512);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "The host is out of memory.");
    memset(data, 0xFF, bytes);  // NaN in every float type
    state.blocks[(char*)data] = {bytes, current_device, lane};
    state.devices_used.insert(current_device);
    used.peak = std::max(used.peak, used.live += bytes);
    return {data, data, &release, stream.device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
static DeviceMemory& memory = *new DeviceMemory;
REGISTER_ALLOCATOR(kPrivateUse1, &memory);

// No kernel of ours sees the host read or write. So while a copy may be under way, the pages of its pinned
// block are protected, and the fault is the report.

static auto& guarded = *new std::set<char*>;
static struct sigaction earlier_handler;

static void unguard(char* start) {
  if (guarded.erase(start)) mprotect(start, state.blocks.at(start).bytes, PROT_READ | PROT_WRITE);
}

static void guard(char* start) {
  Block& block = state.blocks.at(start);
  int allowed = PROT_READ | PROT_WRITE;
  for (auto& [access, time] : block.accesses)
    if (state.host[access.lane] < time) allowed &= access.writes ? PROT_NONE : PROT_READ;
  if (allowed & PROT_WRITE) return unguard(start);
  guarded.insert(start);
  mprotect(start, block.bytes, allowed);
}

static char* pinned_block_of(const void* address) {
  LOCKED;
  Block* block = block_at(address);
  return block && block->device < 0 ? std::prev(state.blocks.upper_bound((char*)address))->first : nullptr;
}

static void on_fault(int signal, siginfo_t* info, void*) {
  LOCKED;
  char* start = pinned_block_of(info->si_addr);
  if (!start) return (void)sigaction(signal, &earlier_handler, nullptr);
  for (auto& [access, time] : state.blocks.at(start).accesses)
    if (state.host[access.lane] < time && access.begin <= info->si_addr && info->si_addr < access.end)
      state.hazards.push_back(c10::str("the host overtakes a copy: stream ", access.lane, " may still be ",
                                       access.writes ? "writing" : "reading", " this pinned memory"));
  unguard(start);
}

static void host_has_advanced() {
  for (char* start : std::set<char*>(guarded)) guard(start);
  for (int device = 0; device < DEVICES; device++) {
    auto& waiting = usage[device].lingering;
    auto done = std::partition(waiting.begin(), waiting.end(), [](auto& entry) { return !state.host.covers(entry.first); });
    for (auto entry = done; entry != waiting.end(); entry++) usage[device].live -= entry->second;
    waiting.erase(done, waiting.end());
  }
}

struct PinnedMemory : Allocator {
  PinnedMemory() {
    struct sigaction action = {};
    action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, &earlier_handler);
  }
  static void unmap(void* data) {  // As on CUDA, it is safe to free a block that is being copied.
    LOCKED;
    munmap(data, state.blocks.at((char*)data).bytes);
    guarded.erase((char*)data), state.blocks.erase((char*)data);
  }
  DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, kCPU};
    LOCKED;
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "The host is out of pinned memory.");
    state.blocks[(char*)memset(data, 0xFF, bytes)] = {bytes, -1};
    return {data, data, &unmap, kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
static PinnedMemory& pinned_memory = *new PinnedMemory;
