// Streams, events and graphs. Each stream is a thread that does its work in order.

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <thread>
#include <utility>

#include "driver.h"

using namespace emulated;

namespace {

struct Lane {
  std::deque<Work> pending;
  uint64_t added = 0, done = 0;
  bool has_thread = false;
  std::condition_variable changed;
};

// The point in a lane at which all that had been added is done.
struct Marker {
  std::shared_ptr<Lane> lane;
  uint64_t count = 0;

  bool reached() const { return !lane || lane->done >= count; }
  void wait(Guard& guard) const {
    while (!reached()) lane->changed.wait(guard);
  }
};

Marker end_of(const std::shared_ptr<Lane>& lane) { return {lane, lane->added}; }

void serve(std::shared_ptr<Lane> lane) {
  LOCK;
  while (lane->changed.wait_for(guard, std::chrono::milliseconds(50), [&] { return !lane->pending.empty(); })) {
    Work work = std::move(lane->pending.front());
    lane->pending.pop_front();
    guard.unlock();
    work();
    work = nullptr;
    guard.lock();
    lane->done++;
    lane->changed.notify_all();
  }
  lane->has_thread = false;
}

void add(const std::shared_ptr<Lane>& lane, Work work) {
  lane->pending.push_back(std::move(work));
  lane->added++;
  lane->changed.notify_all();
  if (!std::exchange(lane->has_thread, true)) std::thread(serve, lane).detach();
}

void add_wait(const std::shared_ptr<Lane>& lane, Marker marker) {
  if (marker.reached() || marker.lane == lane) return;
  add(lane, [=] {
    LOCK;
    marker.wait(guard);
  });
}

}  // namespace

struct CUgraphNode_st {
  Work work;
  std::vector<CUgraphNode> after;
  // Events outside the graph, which each replay waits for or records.
  std::shared_ptr<Marker> awaits, records;
};

struct CUgraph_st {
  cuuint64_t id;
  CUstream origin;
  std::thread::id thread;
  CUstreamCaptureMode mode;
  bool invalid = false;
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<void>> objects;
};

struct CUgraphExec_st {
  struct Step {
    CUgraphNode_st node;
    std::vector<size_t> after;
    std::shared_ptr<Lane> lane;
    bool is_last_of_lane = true;
  };

  // Each comes after those that it depends on.
  std::vector<Step> steps;
  std::vector<std::shared_ptr<void>> objects;
  Marker last_replay;

  // A node goes on in the lane of one that it depends on, if no other has done so.
  size_t place(CUgraphNode node, std::map<CUgraphNode, size_t>& placed) {
    if (placed.count(node)) return placed[node];
    Step step{*node};
    for (CUgraphNode earlier : node->after) step.after.push_back(place(earlier, placed));
    for (size_t earlier : step.after) {
      if (!step.lane && std::exchange(steps[earlier].is_last_of_lane, false)) step.lane = steps[earlier].lane;
    }
    if (!step.lane) step.lane = std::make_shared<Lane>();
    steps.push_back(step);
    return placed[node] = steps.size() - 1;
  }
};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUstream_st {
  CUcontext context;
  bool blocking;
  std::shared_ptr<Lane> lane = std::make_shared<Lane>();
  CUgraph capture = nullptr;
  // The nodes that the next one will follow.
  std::vector<CUgraphNode> frontier;

  CUresult append(CUgraphNode_st node) {
    REQUIRE(!capture->invalid, STREAM_CAPTURE_INVALIDATED);
    node.after = frontier;
    frontier = {&capture->nodes.emplace_back(node)};
    return CUDA_SUCCESS;
  }

  void follow(const CUgraphNode* nodes, size_t count) {
    std::copy_if(nodes, nodes + count, std::back_inserter(frontier),
                 [&](CUgraphNode node) { return !std::count(frontier.begin(), frontier.end(), node); });
  }
};

struct CUevent_st {
  std::shared_ptr<Marker> marker = std::make_shared<Marker>();
  // Where it was last recorded in a capture: the capture's id and the stream's frontier.
  cuuint64_t capture = 0;
  std::vector<CUgraphNode> frontier;
};

namespace {

auto& streams = immortal<std::vector<CUstream>>();
auto& captures = immortal<std::map<cuuint64_t, CUgraph>>();
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local unsigned value_waits, event_records;

CUstream create(bool blocking) { return streams.emplace_back(new CUstream_st{context(), blocking}); }

CUstream legacy_stream() {
  static auto& all = immortal<std::map<CUcontext, CUstream>>();
  return all[context()] ? all[context()] : all[context()] = create(false);
}

// Resolves the default streams, and orders the legacy one against those that block.
CUresult resolve(CUstream& stream) {
  if (stream > CU_STREAM_PER_THREAD) {
    if (stream->blocking && stream->context == context()) add_wait(stream->lane, end_of(legacy_stream()->lane));
    return CUDA_SUCCESS;
  }
  NEEDS_CONTEXT;
  if (stream == CU_STREAM_PER_THREAD) {
    thread_local std::map<CUcontext, CUstream> own;
    stream = own[context()] ? own[context()] : own[context()] = create(true);
    return resolve(stream);
  }
  stream = legacy_stream();
  for (CUstream other : streams) {
    if (!other->blocking || other->context != context()) continue;
    REQUIRE(!other->capture, STREAM_CAPTURE_IMPLICIT);
    add_wait(stream->lane, end_of(other->lane));
  }
  return CUDA_SUCCESS;
}

#define RESOLVE(stream) \
  LOCK;                 \
  TRY(resolve(stream))

CUresult spoil(CUgraph capture, CUresult error = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
  capture->invalid = true;
  return error;
}

}  // namespace

CUresult emulated::enqueue(CUstream stream, Work work) {
  RESOLVE(stream);
  if (!stream->capture) return add(stream->lane, std::move(work)), CUDA_SUCCESS;
  return stream->append({std::move(work)});
}

CUresult emulated::check_not_capturing() {
  LOCK;
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  for (auto [id, capture] : captures) {
    bool own = capture->thread == std::this_thread::get_id() && capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    bool global = capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (own || global) return spoil(capture);
  }
  return CUDA_SUCCESS;
}

void emulated::wait_for_context() {
  LOCK;
  std::vector<Marker> ends;
  for (CUstream stream : streams) {
    if (stream->context == context()) ends.push_back(end_of(stream->lane));
  }
  for (Marker& end : ends) end.wait(guard);
}

API cuStreamCreate(CUstream* stream, unsigned flags) {
  NEEDS_CONTEXT;
  LOCK;
  return give(stream, create(!(flags & CU_STREAM_NON_BLOCKING)));
}

API cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
// Its work goes on, and the context still waits for that.
API cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

API cuStreamGetCtx(CUstream stream, CUcontext* owner) {
  return give(owner, stream > CU_STREAM_PER_THREAD ? stream->context : context());
}

API cuStreamGetId(CUstream stream, unsigned long long* id) {
  RESOLVE(stream);
  return give(id, stream);
}

API cuStreamQuery(CUstream stream) {
  RESOLVE(stream);
  if (stream->capture) return spoil(stream->capture);
  return end_of(stream->lane).reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

API cuStreamSynchronize(CUstream stream) {
  TRY(check_not_capturing());
  RESOLVE(stream);
  if (stream->capture) return spoil(stream->capture);
  end_of(stream->lane).wait(guard);
  return CUDA_SUCCESS;
}

API cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return enqueue(stream, [=] { function(data); });
}

API cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  REQUIRE(flags == CU_STREAM_WAIT_VALUE_GEQ || flags == CU_STREAM_WAIT_VALUE_EQ, NOT_SUPPORTED);
  value_waits++;
  return enqueue(stream, [=] {
    for (;; usleep(50)) {
      int ahead = __atomic_load_n(reinterpret_cast<uint32_t*>(address), __ATOMIC_ACQUIRE) - value;
      if (flags == CU_STREAM_WAIT_VALUE_EQ ? ahead == 0 : ahead >= 0) return;
    }
  });
}

API cuStreamBatchMemOp_v2(CUstream stream, unsigned count, CUstreamBatchMemOpParams* first, unsigned) {
  REQUIRE(count < 256, INVALID_VALUE);
  return enqueue(stream, [operations = std::vector(first, first + count)] {
    for (auto& it : operations) {
      auto word = reinterpret_cast<uint64_t*>(it.waitValue.address);
      uint64_t value = it.waitValue.value64;
      if (it.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) __atomic_store_n(reinterpret_cast<uint32_t*>(word), value, __ATOMIC_SEQ_CST);
      else if (it.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64) __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
      else if (it.operation != CU_STREAM_MEM_OP_WAIT_VALUE_64 || it.waitValue.flags != CU_STREAM_WAIT_VALUE_GEQ) abort();
      else while (int64_t(__atomic_load_n(word, __ATOMIC_SEQ_CST) - value) < 0) usleep(50);
    }
  });
}

// For tests: the thread's waits for a value, and its records of an event, since it last asked.
API emulatedTakeOrdering(unsigned* counts) {
  counts[0] = std::exchange(value_waits, 0), counts[1] = std::exchange(event_records, 0);
  return CUDA_SUCCESS;
}

API cuEventCreate(CUevent* event, unsigned) { return context() ? give(event, new CUevent_st) : CUDA_ERROR_INVALID_CONTEXT; }

API cuEventDestroy(CUevent event) {
  LOCK;
  delete event;
  return CUDA_SUCCESS;
}

API cuEventRecord(CUevent event, CUstream stream) {
  RESOLVE(stream);
  event_records++;
  event->capture = stream->capture ? stream->capture->id : 0;
  event->frontier = stream->frontier;
  if (!stream->capture) *event->marker = end_of(stream->lane);
  return CUDA_SUCCESS;
}

API cuEventQuery(CUevent event) {
  TRY(check_not_capturing());
  LOCK;
  REQUIRE(!event->capture, CAPTURED_EVENT);
  return event->marker->reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

API cuEventSynchronize(CUevent event) {
  TRY(check_not_capturing());
  LOCK;
  REQUIRE(!event->capture, CAPTURED_EVENT);
  Marker(*event->marker).wait(guard);
  return CUDA_SUCCESS;
}

API cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  RESOLVE(stream);
  if (flags & CU_EVENT_WAIT_EXTERNAL) {
    REQUIRE(stream->capture, ILLEGAL_STATE);
    return stream->append({nullptr, {}, event->marker});
  }
  if (!event->capture) {
    if (stream->capture && event->marker->lane) return spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    return add_wait(stream->lane, *event->marker), CUDA_SUCCESS;
  }
  REQUIRE(captures.count(event->capture), INVALID_VALUE);
  CUgraph capture = captures[event->capture];
  REQUIRE(!stream->capture || stream->capture == capture, STREAM_CAPTURE_MERGE);
  stream->capture = capture;
  stream->follow(event->frontier.data(), event->frontier.size());
  return CUDA_SUCCESS;
}

API cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return std::swap(*mode, thread_mode), CUDA_SUCCESS; }

API cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  REQUIRE(stream > CU_STREAM_LEGACY, STREAM_CAPTURE_UNSUPPORTED);
  RESOLVE(stream);
  REQUIRE(!stream->capture, ILLEGAL_STATE);
  static cuuint64_t ids;
  stream->capture = new CUgraph_st{++ids, stream, std::this_thread::get_id(), mode};
  captures[ids] = stream->capture;
  return CUDA_SUCCESS;
}

API cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  RESOLVE(stream);
  CUgraph capture = stream->capture;
  REQUIRE(capture && capture->origin == stream, ILLEGAL_STATE);
  for (CUstream other : streams) {
    if (other->capture == capture) other->capture = nullptr, other->frontier.clear();
  }
  captures.erase(capture->id);
  REQUIRE(!capture->invalid, STREAM_CAPTURE_INVALIDATED);
  return give(graph, capture);
}

API cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                              const CUgraphNode** frontier, size_t* count) {
  RESOLVE(stream);
  CUgraph capture = stream->capture;
  if (!capture) return give(status, CU_STREAM_CAPTURE_STATUS_NONE);
  give(id, capture->id), give(graph, capture), give(frontier, stream->frontier.data()), give(count, stream->frontier.size());
  return give(status, capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

API cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}

#undef cuStreamUpdateCaptureDependencies
#undef cuGraphAddDependencies
#undef cuGraphRemoveDependencies

API cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode* nodes, size_t count, unsigned flags) {
  RESOLVE(stream);
  REQUIRE(stream->capture && flags == CU_STREAM_ADD_CAPTURE_DEPENDENCIES, ILLEGAL_STATE);
  return stream->follow(nodes, count), CUDA_SUCCESS;
}

API cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count, CUevent event) {
  LOCK;
  return give(node, &graph->nodes.emplace_back(CUgraphNode_st{nullptr, {after, after + count}, nullptr, event->marker}));
}

API cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to, size_t count) {
  for (size_t i = 0; i < count; i++) to[i]->after.push_back(from[i]);
  return CUDA_SUCCESS;
}

API cuGraphRemoveDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to, size_t count) {
  for (size_t i = 0; i < count; i++) {
    auto edge = std::find(to[i]->after.begin(), to[i]->after.end(), from[i]);
    REQUIRE(edge != to[i]->after.end(), INVALID_VALUE);
    to[i]->after.erase(edge);
  }
  return CUDA_SUCCESS;
}

API cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned references, unsigned) {
  REQUIRE(references == 1, NOT_SUPPORTED);
  return give(object, new CUuserObject_st{{data, [=](void*) { std::thread(destroy, data).detach(); }}});
}

API cuUserObjectRelease(CUuserObject object, unsigned) { return delete object, CUDA_SUCCESS; }

API cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned flags) {
  LOCK;
  graph->objects.push_back(object->object);
  return flags & CU_GRAPH_USER_OBJECT_MOVE ? cuUserObjectRelease(object, 1) : CUDA_SUCCESS;
}

API cuGraphInstantiateWithFlags(CUgraphExec* replayable, CUgraph graph, unsigned long long) {
  *replayable = new CUgraphExec_st{{}, graph->objects};
  std::map<CUgraphNode, size_t> placed;
  for (CUgraphNode_st& node : graph->nodes) (*replayable)->place(&node, placed);
  return CUDA_SUCCESS;
}

API cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
API cuGraphExecDestroy(CUgraphExec replayable) { return delete replayable, CUDA_SUCCESS; }

API cuGraphLaunch(CUgraphExec replayable, CUstream stream) {
  RESOLVE(stream);
  REQUIRE(!stream->capture, NOT_SUPPORTED);
  add_wait(stream->lane, replayable->last_replay);
  std::vector<Marker> ends;
  for (auto& [node, after, lane, is_last] : replayable->steps) {
    if (after.empty()) add_wait(lane, end_of(stream->lane));
    for (size_t earlier : after) add_wait(lane, ends[earlier]);
    if (node.awaits) add_wait(lane, *node.awaits);
    if (node.work) add(lane, node.work);
    if (node.records) *node.records = end_of(lane);
    ends.push_back(end_of(lane));
  }
  for (auto& step : replayable->steps) {
    if (step.is_last_of_lane) add_wait(stream->lane, end_of(step.lane));
  }
  add(stream->lane, [keep_alive = replayable->objects] {});
  replayable->last_replay = end_of(stream->lane);
  return CUDA_SUCCESS;
}
