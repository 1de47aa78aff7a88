"""TensorRT on the twin. It keeps the rules that the real one documents, and fails where that would misbehave."""

import ctypes
import enum
import json
import traceback
from types import SimpleNamespace

import onnx

from support.library_graphs import without_fp4
from support.twin_memory import cpu_session, new_module, twin, view

_Work = ctypes.CFUNCTYPE(ctypes.c_int)


def tensorrt(version, name="tensorrt"):
    """The module. `calls` holds each call's class, name and argument types, and `state` steers its faults."""
    calls, state = (
        set(),
        SimpleNamespace(builds=0, runs=0, captures=0, fused_builds=True, capturable=True, loads=True, wrong_at=0),
    )
    state.flags, state.least_group = [], 0
    has_fused = name != "tensorrt" or tuple(map(int, version.split(".")[:2])) >= (10, 15)

    class Recorded:
        def __getattribute__(self, attribute):
            value, kind = object.__getattribute__(self, attribute), type(self).__name__
            if attribute.startswith("_"):
                return value
            if not callable(value):
                calls.add((kind, attribute, None))
                return value

            def recording(*arguments):
                calls.add((kind, attribute, tuple(type(argument).__name__ for argument in arguments)))
                return value(*arguments)

            return recording

        def __setattr__(self, attribute, value):
            if not attribute.startswith("_"):
                calls.add((type(self).__name__, attribute, None))
            object.__setattr__(self, attribute, value)

    class ILogger:
        Severity = SimpleNamespace(ERROR=1)

    class INetworkDefinition(Recorded):
        pass

    class OnnxParser(Recorded):
        num_errors = 0

        def __init__(self, network, logger):
            self._network = network

        def supports_operator(self, kind):
            return has_fused

        def parse_from_file(self, path):
            self._network._model = onnx.load(path)
            return True

    class IOptimizationProfile(Recorded):
        def set_shape(self, tensor, least, usual, most):
            assert all(a <= b <= c for a, b, c in zip(least, usual, most, strict=True))
            self._bounds[tensor] = least, most

    class IBuilderConfig(Recorded):
        def clear_flag(self, flag):
            pass

        def set_flag(self, flag):
            state.flags.append(flag.name)

        def add_optimization_profile(self, profile):
            self._profiles.append(profile._bounds)

    class Builder(Recorded):
        def __init__(self, logger):
            self._logger = logger

        def create_network(self, flags):
            return INetworkDefinition()

        def create_builder_config(self):
            return _made(IBuilderConfig, profiles=[])

        def create_optimization_profile(self):
            return _made(IOptimizationProfile, bounds={})

        def build_serialized_network(self, network, config):
            if any(node.op_type == "Attention" for node in network._model.graph.node) and not state.fused_builds:
                return self._logger.log(1, "No fused kernel was found.")
            sizes = (x.i for node in network._model.graph.node for x in node.attribute if x.name == "block_size")
            if any(size < state.least_group for size in sizes):
                return self._logger.log(1, "The block size is not supported.")
            state.builds += 1
            return json.dumps([version, config._profiles]).encode() + b"\n" + without_fp4(network._model)

    class Runtime(Recorded):
        def __init__(self, logger):
            self._logger = logger

        def deserialize_cuda_engine(self, content):
            header, _, model = bytes(content).partition(b"\n")
            if not state.loads or not header.startswith(f'["{version}"'.encode()):
                return self._logger.log(1, "The engine plan file is not compatible.")
            session = cpu_session(model)
            ports = {port.name: port for port in (*session.get_inputs(), *session.get_outputs())}
            return _made(ICudaEngine, session=session, ports=ports, profiles=json.loads(header)[1])

    class ICudaEngine(Recorded):
        device_memory_size_v2 = 4096
        num_io_tensors = property(lambda self: len(self._ports))

        def get_tensor_name(self, index):
            return list(self._ports)[index]

        def create_runtime_config(self):
            return IRuntimeConfig()

        def create_execution_context(self, how):
            return _made(IExecutionContext, engine=self, shapes={}, addresses={}, work=[], has_memory=False)

    class IRuntimeCache(Recorded):
        def deserialize(self, content):
            return content == b"kernels"

        def reset(self):
            pass

        def serialize(self):
            return b"kernels"

    class IRuntimeConfig(Recorded):
        def set_execution_context_allocation_strategy(self, strategy):
            pass

        def create_runtime_cache(self):
            return IRuntimeCache()

        def set_runtime_cache(self, cache):
            pass

    class IExecutionContext(Recorded):
        _has_run = _is_captured = False

        def set_device_memory(self, address, size):
            self._has_memory = view(address, "u1", size).size >= ICudaEngine.device_memory_size_v2

        def set_optimization_profile_async(self, index, stream):
            self._bounds = self._engine._profiles[index]
            return True

        def set_input_shape(self, tensor, shape):
            assert not self._is_captured, "a captured graph would follow this change"
            self._shapes[tensor], self._has_run = shape, False
            return all(low <= size <= high for size, low, high in zip(shape, *self._bounds[tensor], strict=True))

        def set_tensor_address(self, tensor, address):
            self._addresses[tensor] = address
            return tensor in self._engine._ports

        def execute_async_v3(self, stream):
            assert self._has_memory and self._addresses.keys() == self._engine._ports.keys()
            if twin("is_capturing", ctypes.c_void_p(stream)):
                assert self._has_run, "the first run after a change of shape cannot be captured"
                if not state.capturable:
                    return False
                self._is_captured, state.captures = True, state.captures + 1
            session, shapes, addresses = self._engine._session, dict(self._shapes), dict(self._addresses)
            if shapes.get("positions") == (state.wrong_at,):
                addresses["embedded"] = addresses["mask"]
            self._work.append(_Work(lambda: _fails(_run_engine, session, shapes, addresses)))
            self._has_run, state.runs = True, state.runs + 1
            return twin("enqueue", ctypes.c_void_p(stream), self._work[-1]) == 0

    module = new_module(name, version, calls=calls, state=state)
    enums = {
        "BuilderFlag": "TF32 SPARSE_WEIGHTS",
        "NetworkDefinitionCreationFlag": "STRONGLY_TYPED",
        "ExecutionContextAllocationStrategy": "USER_MANAGED",
    }
    if name == "tensorrt_rtx":
        enums["DynamicShapesKernelSpecializationStrategy"] = "EAGER"
    module.enums = enums
    vars(module).update({kind: enum.IntEnum(kind, members) for kind, members in enums.items()})
    vars(module).update({kind.__name__: kind for kind in (ILogger, Builder, OnnxParser, Runtime)})
    return module


def _made(kind, **private):
    made = kind()
    for name, value in private.items():
        setattr(made, f"_{name}", value)
    return made


def _fails(work, *arguments):
    try:
        work(*arguments)
    except Exception:
        traceback.print_exc()
        return True
    return False


def _run_engine(session, shapes, addresses):
    types = {"tensor(float)": "<f4", "tensor(float16)": "<f2", "tensor(int64)": "<i8"}
    inputs = {
        port.name: view(addresses[port.name], types[port.type], shapes.get(port.name, port.shape))
        for port in session.get_inputs()
    }
    if "start" in inputs:  # TensorRT drops writes past the end
        rows = next(inputs[name].shape[2] for name in inputs if name.startswith("mask"))
        assert inputs["start"][0] + rows <= max(inputs[name].shape[2] for name in inputs if name.endswith(".keys"))
    for port, result in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        if port.name.endswith(".updated"):
            assert addresses[port.name] == addresses[port.name.removesuffix(".updated")]
        view(addresses[port.name], result.dtype, result.shape)[...] = result
