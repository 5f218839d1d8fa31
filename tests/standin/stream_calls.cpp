// The driver's calls for streams, events, graphs and the work that goes into them.

#include <algorithm>
#include <cstring>

#include "tests/standin/state.h"

namespace hotrow::standin {
namespace {

// The null stream is refused too: its implicit ordering is not modelled.
int stream_call(std::string_view name, Handle handle, const std::function<int(State&, Stream&)>& body,
                Frees frees = Frees::no) {
  const auto with_stream = [&](State& state) {
    Stream* stream = state.streams.get(handle);
    return stream != nullptr ? body(state, *stream) : code::invalid_handle;
  };
  return call(name, Needs::context, with_stream, frees);
}

int event_call(std::string_view name, Handle handle, const std::function<int(State&, Event&)>& body) {
  return call(name, Needs::context, [&](State& state) {
    Event* event = state.events.get(handle);
    if (event == nullptr) return code::invalid_handle;
    if (!event->capture) return body(state, *event);
    if (!event->capture->ended) event->capture->invalid = true;
    return code::captured_event;
  });
}

int void_capture(Stream& stream, int result) {
  stream.capture->invalid = true;
  return result;
}

int add_node(Stream& stream, Work work, std::optional<size_t> after = {}) {
  if (stream.capture->invalid) return code::stream_capture_invalidated;
  stream.capture->nodes.push_back({std::move(work), stream.branch, after});
  return code::success;
}

void charge_call(State& state) { state.timeline.host_time += state.settings.call_us * 1e-6; }

int submit(State& state, Stream& stream, Work work) {
  if (stream.capture) return add_node(stream, std::move(work));
  charge_call(state);
  state.timeline.enqueue(*stream.queue, std::move(work));
  return code::success;
}

bool lies_in(Space space, const void* pointer, size_t bytes) {
  const Allocation* allocation = find_allocation(pointer, bytes);
  return allocation != nullptr && allocation->space == space;
}

// A graph may be replayed after the memory that it names was freed.
Work copy_work(State& state, void* to, const void* from, size_t bytes, CopyEngine engine) {
  const auto copy = [&timeline = state.timeline, to, from, bytes] {
    const auto is_freed = [&](const void* pointer) { return in_arena(pointer) && !find_allocation(pointer, bytes); };
    if (is_freed(to) || is_freed(from)) {
      timeline.sticky_error = code::illegal_address;
    } else {
      copy_bytes(to, from, bytes);
    }
  };
  return {.move_bytes = copy, .bytes = engine == CopyEngine::none ? 2 * bytes : bytes, .engine = engine};
}

int copy_over_bus(State& state, Stream& stream, void* to, const void* from, size_t bytes, CopyEngine engine) {
  const void* host_side = engine == CopyEngine::to_host ? to : from;
  const void* device = engine == CopyEngine::to_host ? from : to;
  const bool pageable = !in_arena(host_side);
  if (host_side == nullptr || !lies_in(Space::device, device, bytes) ||
      (!pageable && !lies_in(Space::pinned, host_side, bytes))) {
    return code::invalid_value;
  }
  state.counters.pageable_copies += pageable;
  const int result = submit(state, stream, copy_work(state, to, from, bytes, engine));
  // The caller may reuse pageable memory as soon as the call returns.
  if (pageable && !stream.capture) state.timeline.synchronize(stream.queue->last);
  return result;
}

bool within_limits(const LaunchConfig& config, const Function& function) {
  constexpr unsigned max_grid[] = {0x7fffffff, 65535, 65535};
  constexpr unsigned max_block[] = {1024, 1024, 64};
  for (int axis = 0; axis < 3; ++axis) {
    if (config.grid[axis] == 0 || config.grid[axis] > max_grid[axis]) return false;
    if (config.block[axis] == 0 || config.block[axis] > max_block[axis]) return false;
  }
  return config.block[0] * config.block[1] * config.block[2] <= 1024 &&
         config.shared_bytes <= function.max_dynamic_shared;
}

// Whether the stream that began the capture waits, however indirectly, for all work on the others.
bool is_joined(const Capture& capture) {
  std::vector<bool> awaited(capture.nodes.size());
  std::vector<bool> branch_awaited(capture.branches);
  branch_awaited[0] = true;
  for (size_t i = capture.nodes.size(); i-- > 0;) {
    const GraphNode& node = capture.nodes[i];
    if (awaited[i]) branch_awaited[node.branch] = true;
    if (branch_awaited[node.branch]) {
      if (node.after) awaited[*node.after] = true;
    } else if (node.work.launch || node.work.move_bytes) {
      return false;
    }
  }
  return true;
}

}  // namespace

int submit_library_work(Handle handle, Work work) {
  return stream_call("cublasLtMatmul", handle, [&](State& state, Stream& stream) {
    ++state.counters.library_products;
    return submit(state, stream, std::move(work));
  });
}

int cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, Handle handle) {
  return stream_call("cuMemcpyHtoDAsync", handle, [&](State& state, Stream& stream) {
    return copy_over_bus(state, stream, reinterpret_cast<void*>(to), from, bytes, CopyEngine::to_device);
  });
}

int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Handle handle) {
  return stream_call("cuMemcpyDtoHAsync", handle, [&](State& state, Stream& stream) {
    return copy_over_bus(state, stream, to, reinterpret_cast<void*>(from), bytes, CopyEngine::to_host);
  });
}

int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Handle handle) {
  return stream_call("cuMemcpyDtoDAsync", handle, [&](State& state, Stream& stream) {
    void* target = reinterpret_cast<void*>(to);
    const void* source = reinterpret_cast<void*>(from);
    if (!lies_in(Space::device, target, bytes) || !lies_in(Space::device, source, bytes)) return code::invalid_value;
    return submit(state, stream, copy_work(state, target, source, bytes, CopyEngine::none));
  });
}

int cuMemsetD8Async(Address address, unsigned char value, size_t bytes, Handle handle) {
  return stream_call("cuMemsetD8Async", handle, [&](State& state, Stream& stream) {
    void* target = reinterpret_cast<void*>(address);
    if (find_allocation(target, bytes) == nullptr) return code::invalid_value;
    const auto fill = [&timeline = state.timeline, target, value, bytes] {
      if (find_allocation(target, bytes) == nullptr) {
        timeline.sticky_error = code::illegal_address;
      } else {
        std::memset(target, value, bytes);
      }
    };
    return submit(state, stream, {.move_bytes = fill, .bytes = bytes});
  });
}

int cuLaunchKernelEx(const LaunchConfig* config, Handle handle, void** parameters, void** extra) {
  return stream_call("cuLaunchKernelEx", config->stream, [&](State& state, Stream& stream) {
    const Function* function = state.functions.get(handle);
    if (function == nullptr) return code::invalid_handle;
    if (parameters == nullptr || extra != nullptr || !within_limits(*config, *function)) return code::invalid_value;
    for (const cuda::LaunchAttribute& attribute : std::span(config->attributes, config->attribute_count)) {
      if (attribute.id != cuda::launch_programmatic_serialization || state.settings.sm < 90) return code::not_supported;
      state.counters.overlapped_launches += attribute.value[0] != 0;
    }
    ++state.counters.launches;
    if (state.settings.lost_kernel == function->kernel->name) return code::success;
    const auto* arguments = static_cast<const std::byte*>(parameters[0]);
    Launch launch{.kernel = function->kernel,
                  .grid = {config->grid[0], config->grid[1], config->grid[2]},
                  .block = {config->block[0], config->block[1], config->block[2]},
                  .shared_bytes = config->shared_bytes,
                  .arguments = {arguments, arguments + function->kernel->argument_bytes}};
    launch.sm = state.settings.sm;
    const int result = submit(state, stream, {.launch = std::make_shared<Launch>(std::move(launch))});
    if (state.settings.blocking_launches && !stream.capture) state.timeline.synchronize(stream.queue->last);
    return result;
  });
}

int cuStreamCreate(Handle* stream, unsigned /*flags*/) {
  return call("cuStreamCreate", Needs::context, [&](State& state) {
    *stream = state.streams.add({.queue = state.timeline.new_queue()});
    return code::success;
  });
}

int cuStreamDestroy_v2(Handle stream) {
  const auto destroy = [&](State& state) { return state.streams.destroy(stream); };
  return call("cuStreamDestroy", Needs::context, destroy, Frees::yes);
}

int cuStreamSynchronize(Handle handle) {
  return stream_call("cuStreamSynchronize", handle, [](State& state, Stream& stream) {
    if (stream.capture) return void_capture(stream, code::stream_capture_unsupported);
    ++state.counters.host_waits;
    state.timeline.synchronize(stream.queue->last);
    return code::success;
  });
}

int cuStreamQuery(Handle handle) {
  return stream_call("cuStreamQuery", handle, [](State& state, Stream& stream) {
    if (stream.capture) return void_capture(stream, code::stream_capture_unsupported);
    return state.timeline.query(stream.queue->last) ? code::success : code::not_ready;
  });
}

int cuStreamWaitEvent(Handle handle, Handle event_handle, unsigned /*flags*/) {
  return stream_call("cuStreamWaitEvent", handle, [&](State& state, Stream& stream) {
    const Event* event = state.events.get(event_handle);
    if (event == nullptr) return code::invalid_handle;
    if (!event->capture) {
      if (!event->record) return code::success;
      if (stream.capture) return void_capture(stream, code::stream_capture_isolation);
      state.timeline.enqueue(*stream.queue, {}, event->record);
      return code::success;
    }
    if (event->capture->ended) return code::invalid_value;
    if (!stream.capture) {
      stream.capture = event->capture;
      stream.branch = stream.capture->branches++;
    }
    if (stream.capture != event->capture) return void_capture(stream, code::stream_capture_merge);
    return add_node(stream, {}, event->node);
  });
}

int cuStreamWaitValue32_v2(Handle handle, Address address, unsigned value, unsigned flags) {
  return stream_call("cuStreamWaitValue32", handle, [&](State& state, Stream& stream) {
    auto* counter = reinterpret_cast<uint32_t*>(address);
    if (!lies_in(Space::pinned, counter, sizeof *counter) || flags != cuda::wait_value_at_least)
      return code::invalid_value;
    return submit(state, stream, {.awaited = {counter, value}});
  });
}

int cuEventCreate(Handle* event, unsigned flags) {
  return call("cuEventCreate", Needs::context, [&](State& state) {
    *event = state.events.add({.timing = (flags & cuda::event_disable_timing) == 0});
    return code::success;
  });
}

int cuEventDestroy_v2(Handle event) {
  const auto destroy = [&](State& state) { return state.events.destroy(event); };
  return call("cuEventDestroy", Needs::context, destroy, Frees::yes);
}

int cuEventRecord(Handle event_handle, Handle handle) {
  return stream_call("cuEventRecord", handle, [&](State& state, Stream& stream) {
    Event* event = state.events.get(event_handle);
    if (event == nullptr) return code::invalid_handle;
    event->capture = stream.capture;
    if (stream.capture) {
      event->node = stream.capture->nodes.size();
      return add_node(stream, {});
    }
    event->record = state.timeline.enqueue(*stream.queue, {});
    return code::success;
  });
}

int cuEventSynchronize(Handle handle) {
  return event_call("cuEventSynchronize", handle, [](State& state, Event& event) {
    ++state.counters.host_waits;
    state.timeline.synchronize(event.record);
    return code::success;
  });
}

int cuEventQuery(Handle handle) {
  return event_call("cuEventQuery", handle, [](State& state, Event& event) {
    return state.timeline.query(event.record) ? code::success : code::not_ready;
  });
}

int cuEventElapsedTime(float* milliseconds, Handle start_handle, Handle end_handle) {
  return event_call("cuEventElapsedTime", end_handle, [&](State& state, Event& end) {
    const Event* start = state.events.get(start_handle);
    if (start == nullptr || !start->timing || !start->record || !end.timing || !end.record) return code::invalid_handle;
    if (!state.timeline.query(start->record) || !state.timeline.query(end.record)) return code::not_ready;
    *milliseconds = static_cast<float>((*end.record->end - *start->record->end) * 1e3);
    return code::success;
  });
}

int cuStreamBeginCapture_v2(Handle handle, int mode) {
  return stream_call("cuStreamBeginCapture", handle, [&](State&, Stream& stream) {
    if (stream.capture) return code::illegal_state;
    stream.capture = std::make_shared<Capture>(Capture{.thread = std::this_thread::get_id(), .mode = mode});
    stream.branch = 0;
    return code::success;
  });
}

int cuStreamEndCapture(Handle handle, Handle* graph) {
  const auto end = [&](State& state, Stream& stream) {
    *graph = nullptr;
    const std::shared_ptr<Capture> capture = stream.capture;
    if (!capture) return code::illegal_state;
    if (stream.branch != 0) return void_capture(stream, code::stream_capture_unmatched);
    if (capture->mode != cuda::capture_relaxed && capture->thread != std::this_thread::get_id()) {
      return void_capture(stream, code::stream_capture_wrong_thread);
    }
    capture->ended = true;
    for (auto& entry : state.streams) {
      if (entry.second.capture == capture) entry.second.capture = nullptr;
    }
    if (capture->invalid) return code::stream_capture_invalidated;
    if (!is_joined(*capture)) return code::stream_capture_unjoined;
    *graph = state.graphs.add(capture);
    return code::success;
  };
  return stream_call("cuStreamEndCapture", handle, end, Frees::yes);
}

int cuGraphInstantiateWithFlags(Handle* result, Handle handle, unsigned long long /*flags*/) {
  return call("cuGraphInstantiateWithFlags", Needs::context, [&](State& state) {
    const auto* graph = state.graphs.get(handle);
    if (graph == nullptr) return code::invalid_value;
    Executable executable{.graph = *graph, .queues = {nullptr}};  // branch 0 runs in the stream that replays it
    while (executable.queues.size() < (*graph)->branches) executable.queues.push_back(state.timeline.new_queue());
    *result = state.executables.add(std::move(executable));
    return code::success;
  });
}

int cuGraphDestroy(Handle graph) {
  const auto destroy = [&](State& state) { return state.graphs.destroy(graph); };
  return call("cuGraphDestroy", Needs::context, destroy, Frees::yes);
}

int cuGraphExecDestroy(Handle executable) {
  const auto destroy = [&](State& state) { return state.executables.destroy(executable); };
  return call("cuGraphExecDestroy", Needs::context, destroy, Frees::yes);
}

int cuGraphLaunch(Handle executable_handle, Handle handle) {
  return stream_call("cuGraphLaunch", handle, [&](State& state, Stream& stream) {
    Executable* executable = state.executables.get(executable_handle);
    if (executable == nullptr) return code::invalid_value;
    if (stream.capture) return void_capture(stream, code::stream_capture_unsupported);
    ++state.counters.graph_launches;
    charge_call(state);
    executable->queues[0] = stream.queue;
    state.timeline.enqueue(*stream.queue, {}, executable->last_replay);  // replays of one graph never overlap
    std::vector<OperationPtr> queued;
    queued.reserve(executable->graph->nodes.size());
    for (const GraphNode& node : executable->graph->nodes) {
      const OperationPtr after = node.after ? queued[*node.after] : nullptr;
      queued.push_back(state.timeline.enqueue(*executable->queues[node.branch], node.work, after));
    }
    executable->last_replay = stream.queue->last;
    return code::success;
  });
}

}  // namespace hotrow::standin
