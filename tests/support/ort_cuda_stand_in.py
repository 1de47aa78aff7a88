"""onnxruntime-gpu on the twin."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime

from support.twin_memory import cpu_session, new_module, twin, view


def onnxruntime_gpu(version):
    """The module. Before 1.29 a mask makes attention fail. `state` steers its faults, and counts replays."""
    state = SimpleNamespace(provider="CUDAExecutionProvider", fault="", replays=0, sessions=[])

    class Binding:
        def __init__(self, real):
            self.real, self.bind_cpu_input = real, real.bind_cpu_input

        def bind_input(self, *port):
            self.real.bind_input(*self._on_host(*port))

        def bind_output(self, *port):
            self.real.bind_output(*self._on_host(*port))

        def _on_host(self, name, device, index, dtype, shape, address):
            assert device == "cuda" and view(address, dtype, shape).size
            return name, "cpu", index, dtype, shape, address

    class InferenceSession:
        def __init__(self, model, settings, providers, enable_fallback):
            if state.fault:
                raise RuntimeError(state.fault)
            ((_, self.choices),) = providers
            assert settings.get_session_config_entry("session.disable_cpu_ep_fallback") == "1" and not enable_fallback
            nodes = onnx.load_from_string(model if isinstance(model, bytes) else Path(model).read_bytes()).graph.node
            assert not any(node.op_type == "Shape" for node in nodes), "that would belong on the CPU"
            has_mask = any(node.op_type == "GroupQueryAttention" and len(node.input) > 10 for node in nodes)
            self._fails = has_mask and tuple(map(int, version.split(".")[:2])) < (1, 29)
            self._real, self._captured, self.nodes = cpu_session(model), {}, nodes
            state.sessions.append(self)

        def disable_fallback(self):
            pass

        def get_providers(self):
            return [state.provider]

        def io_binding(self):
            return Binding(self._real.io_binding())

        def run(self, names, inputs):
            if self._fails:
                raise RuntimeError("attention_bias is not supported in GroupQueryAttention cuda kernel.")
            return self._real.run(names, inputs)

        def run_with_iobinding(self, binding, run):
            """A replay ignores the binding that it is given."""
            assert not self._fails and self.choices["enable_cuda_graph"] == "1"
            if (number := run.get_run_config_entry("gpu_graph_id")) != "-1":
                state.replays += number in self._captured
                binding = self._captured.setdefault(number, binding)
            twin("finish", ctypes.c_void_p(int(self.choices["user_compute_stream"])))
            self._real.run_with_iobinding(binding.real)

    real = {name: getattr(onnxruntime, name) for name in ("SessionOptions", "RunOptions", "GraphOptimizationLevel")}
    return new_module(
        "onnxruntime",
        version,
        InferenceSession=InferenceSession,
        get_available_providers=lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"],
        state=state,
        **real,
    )
