// The part of libcuda that edgekit calls, so that cuda-bindings and all launch code run unchanged.
// Work is queued until it is waited for, and fresh memory holds NaN. TWIN_* variables describe the GPU.
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "twin.h"

namespace {

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500,
              NOT_READY = 600, LAUNCH_FAILED = 719, CAPTURE_UNSUPPORTED = 900, UNKNOWN = 999 };
using Work = std::vector<std::function<void()>>;

struct Stream {
  Work work, captured;
  bool capturing = false;
};

using Event = std::chrono::steady_clock::time_point;

struct LaunchConfig {
  Index grid, block;
  unsigned shared_bytes;
  Stream* stream;
  struct Attribute { int id, padding, value; }* attributes;
  unsigned attribute_count;
};

struct Copy2D {
  struct { size_t x, y; int memory_type; void* host; char* device; void* array; size_t pitch; } from, to;
  size_t width, height;
};

std::recursive_mutex lock;
std::map<char*, size_t> allocations;
std::vector<Stream*> streams;
int holders, objects;
int lasting_failure;  // until the context's last holder lets go
thread_local int pushed;

long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }

size_t free_bytes() {
  size_t left = setting("TWIN_MEMORY", 8L << 30);
  for (auto [address, size] : allocations) left -= size;
  return left;
}

bool is_allocated(char* address, size_t size) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && address + size <= std::prev(after)->first + std::prev(after)->second;
}

bool holds_rows(char* address, size_t pitch, size_t width, size_t height) {
  return width && height && width <= pitch && is_allocated(address, (height - 1) * pitch + width);
}

int enqueue(Stream* stream, std::function<void()> job) {
  (stream->capturing ? stream->captured : stream->work).push_back(job);
  return SUCCESS;
}

int finish(Stream* stream) {
  if (stream->capturing) return CAPTURE_UNSUPPORTED;
  for (auto& job : stream->work)
    if (!lasting_failure) job();
  stream->work.clear();
  return lasting_failure;
}

int launch(twin::Launch shape, Index block, Stream* stream, void** parameters) {
  const Index grid = shape.grid;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || block.y != 1 || block.z != 1 || !block.x ||
      block.x % 32 || block.x > shape.kernel->most_threads || shape.shared_bytes > shape.kernel->shared_limit ||
      (shape.overlapping && setting("TWIN_CAPABILITY", 90) < 90))
    return INVALID_VALUE;
  if (setting("TWIN_IDLE", 0)) return SUCCESS;
  const char* first = static_cast<char*>(parameters[0]);
  return enqueue(stream, [shape, arguments = std::vector<char>(first, first + shape.kernel->argument_bytes)] {
    if (const char* fault = twin::run(shape, arguments.data())) {
      fprintf(stderr, "twin: in %s, %s\n", shape.kernel->name, fault);
      lasting_failure = LAUNCH_FAILED;
    }
  });
}

}  // namespace

bool twin::is_global(const void* address) {
  return is_allocated(const_cast<char*>(static_cast<const char*>(address)), 1);
}

#define IN_CONTEXT                         \
  std::lock_guard guard(lock);             \
  if (!pushed || !holders) return INVALID_CONTEXT; \
  if (lasting_failure) return lasting_failure

extern "C" {

int twin_live_objects() { return allocations.size() + streams.size() + objects + holders + pushed; }
void twin_lose_device() { lasting_failure = UNKNOWN; }

// For the stand-ins of other runtimes, whose work is queued and captured like a kernel.
int twin_is_allocated(char* address, size_t size) { return is_allocated(address, size); }
int twin_is_capturing(Stream* stream) { return stream->capturing; }
int twin_finish(Stream* stream) { return finish(stream); }

int twin_enqueue(Stream* stream, int (*fails)()) {
  return enqueue(stream, [=] { lasting_failure = fails() ? LAUNCH_FAILED : lasting_failure; });
}

// Bindings ask for a function by its plain name.
int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return (*function = dlsym(self, name)) ? SUCCESS : NOT_FOUND;
}

int cuInit(unsigned) { return setting("TWIN_INIT_STATUS", SUCCESS); }
int cuDriverGetVersion(int* version) { return *version = setting("TWIN_DRIVER", 13000), SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
int cuDeviceGet(int* device, int index) { return *device = index, SUCCESS; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Host twin"), SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const long capability = setting("TWIN_CAPABILITY", 90);
  const std::map<int, long> known = {{16, setting("TWIN_PROCESSORS", 4)}, {18, setting("TWIN_INTEGRATED", 0)},
                                     {38, 16 << 10}, {75, capability / 10}, {76, capability % 10}};
  return known.count(attribute) ? (*value = known.at(attribute), SUCCESS) : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(void** context, int) {
  std::lock_guard guard(lock);
  return ++holders, *context = &holders, SUCCESS;
}

int cuDevicePrimaryCtxRelease(int) {
  std::lock_guard guard(lock);
  if (--holders || !lasting_failure) return SUCCESS;  // a sound context keeps what was leaked, for tests to find
  for (auto [address, size] : allocations) free(address);
  allocations.clear(), streams.clear();
  return objects = lasting_failure = SUCCESS;
}

int cuCtxPushCurrent(void*) { return ++pushed, SUCCESS; }
int cuCtxPopCurrent(void**) { return pushed ? (--pushed, SUCCESS) : INVALID_CONTEXT; }

int cuMemGetInfo(size_t* available, size_t* total) {
  IN_CONTEXT;
  return *total = *available = setting("TWIN_REPORTED_FREE", free_bytes()), SUCCESS;
}

int cuMemAlloc(char** address, size_t size) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (size > free_bytes() || posix_memalign(reinterpret_cast<void**>(address), 256, size)) return OUT_OF_MEMORY;
  return memset(*address, 0xff, size), allocations[*address] = size, SUCCESS;
}

int cuMemFree(char* address) {
  IN_CONTEXT;
  return allocations.erase(address) ? (free(address), SUCCESS) : INVALID_VALUE;
}

int cuMemHostAlloc(char** address, size_t size, unsigned) { return cuMemAlloc(address, size); }
int cuMemFreeHost(char* address) { return cuMemFree(address); }
int cuMemHostGetDevicePointer(char** address, char* host, unsigned) { return *address = host, SUCCESS; }

int cuMemsetD8Async(char* to, unsigned char value, size_t size, Stream* stream) {
  IN_CONTEXT;
  return is_allocated(to, size) ? enqueue(stream, [=] { memset(to, value, size); }) : INVALID_VALUE;
}

int cuMemsetD2D8Async(char* to, size_t pitch, unsigned char value, size_t width, size_t height, Stream* stream) {
  IN_CONTEXT;
  if (!holds_rows(to, pitch, width, height)) return INVALID_VALUE;
  return enqueue(stream, [=] {
    for (size_t row = 0; row < height; ++row) memset(to + row * pitch, value, width);
  });
}

int cuMemcpy2DAsync(const Copy2D* copy, Stream* stream) {
  IN_CONTEXT;
  for (const auto& side : {copy->from, copy->to})
    if (side.memory_type != 2 || side.x || side.y || !holds_rows(side.device, side.pitch, copy->width, copy->height))
      return INVALID_VALUE;
  return enqueue(stream, [c = *copy] {
    for (size_t row = 0; row < c.height; ++row)
      memcpy(c.to.device + row * c.to.pitch, c.from.device + row * c.from.pitch, c.width);
  });
}

int cuMemcpyHtoDAsync(char* to, char* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  return is_allocated(to, size) ? enqueue(stream, [=] { memcpy(to, from, size); }) : INVALID_VALUE;
}

int cuMemcpyDtoHAsync(char* to, char* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  return is_allocated(from, size) ? enqueue(stream, [=] { memcpy(to, from, size); }) : INVALID_VALUE;
}

int cuStreamCreate(Stream** stream, unsigned) {
  IN_CONTEXT;
  return streams.push_back(*stream = new Stream), SUCCESS;
}

int cuStreamDestroy(Stream* stream) {
  IN_CONTEXT;
  return std::erase(streams, stream), delete stream, SUCCESS;
}

// Green contexts, for the benchmark. They confine nothing here.
int cuDeviceGetDevResource(int, int*, int) { return SUCCESS; }
int cuDevResourceGenerateDesc(void**, void*, unsigned) { return SUCCESS; }
int cuGreenCtxCreate(void**, void*, int, unsigned) { return SUCCESS; }
int cuGreenCtxDestroy(void*) { return SUCCESS; }
int cuGreenCtxStreamCreate(Stream** stream, void*, unsigned flags, int) { return cuStreamCreate(stream, flags); }

int cuDevSmResourceSplitByCount(unsigned* parts, unsigned*, void*, void*, unsigned, unsigned count) {
  return parts[24] = count, SUCCESS;  // the field sm.smCount
}

int cuStreamSynchronize(Stream* stream) {
  IN_CONTEXT;
  return finish(stream);
}

int cuEventCreate(Event** event, unsigned) {
  IN_CONTEXT;
  return ++objects, *event = new Event, SUCCESS;
}

int cuEventDestroy(Event* event) {
  IN_CONTEXT;
  return --objects, delete event, SUCCESS;
}

int cuEventRecord(Event* event, Stream* stream) {
  IN_CONTEXT;
  return *event = {}, enqueue(stream, [=] { *event = Event::clock::now(); });
}

int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  IN_CONTEXT;
  if (*start == Event() || *end == Event()) return NOT_READY;
  return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), SUCCESS;
}

int cuStreamBeginCapture(Stream* stream, int) {
  IN_CONTEXT;
  return stream->capturing ? CAPTURE_UNSUPPORTED : (stream->capturing = true, SUCCESS);
}

int cuStreamEndCapture(Stream* stream, Work** graph) {
  IN_CONTEXT;
  return stream->capturing = false, ++objects, *graph = new Work(std::move(stream->captured)), SUCCESS;
}

int cuGraphInstantiateWithFlags(Work** executable, Work* graph, unsigned long long) {
  IN_CONTEXT;
  return ++objects, *executable = new Work(*graph), SUCCESS;
}

int cuGraphDestroy(Work* graph) {
  IN_CONTEXT;
  return --objects, delete graph, SUCCESS;
}

int cuGraphExecDestroy(Work* graph) { return cuGraphDestroy(graph); }

int cuGraphLaunch(Work* graph, Stream* stream) {
  IN_CONTEXT;
  for (auto& job : *graph) enqueue(stream, job);
  return SUCCESS;
}

// The twin's NVRTC gives the path of a shared library as the cubin.
int cuModuleLoadData(void** module, const char* path) {
  IN_CONTEXT;
  return (*module = dlopen(path, RTLD_NOW)) ? (++objects, SUCCESS) : NOT_FOUND;
}

int cuModuleUnload(void*) {
  IN_CONTEXT;
  return --objects, SUCCESS;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  IN_CONTEXT;
  return (*function = dlsym(module, (std::string(name) + "_kernel").c_str())) ? SUCCESS : NOT_FOUND;
}

int cuFuncGetAttribute(int* value, int attribute, twin::Kernel*) {
  return *value = 0, attribute == 1 ? SUCCESS : INVALID_VALUE;
}

int cuFuncSetAttribute(twin::Kernel* kernel, int attribute, int value) {
  return attribute == 8 && value <= 99 << 10 ? (kernel->shared_limit = value, SUCCESS) : INVALID_VALUE;
}

int cuLaunchKernel(twin::Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, Stream* stream, void** parameters, void**) {
  IN_CONTEXT;
  return launch({kernel, {x, y, z}, threads, shared_bytes, false}, {threads, threads_y, threads_z}, stream, parameters);
}

int cuLaunchKernelEx(const LaunchConfig* config, twin::Kernel* kernel, void** parameters, void**) {
  IN_CONTEXT;
  const auto& [grid, block, shared_bytes, stream, attributes, attribute_count] = *config;
  if (attribute_count != 1 || attributes->id != 6 || attributes->value != 1) return INVALID_VALUE;
  return launch({kernel, grid, block.x, shared_bytes, true}, block, stream, parameters);
}

}  // extern "C"
