"""onnxruntime-gpu on the twin."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime

from support.twin_memory import cpu_session, new_module, twin, view


def _assert_fits_the_cuda_kernel(node, tensors):
    """What it demands of QMoE, and the CPU's does not."""
    settings = {each.name: each.i for each in node.attribute}
    assert settings["weights_prepacked"] == 0 and not any(node.input[8:11]) and not any(node.input[13:])
    for codes, scales in (node.input[2:4], node.input[5:7]):
        assert tensors[codes].dims[2] * 8 // settings["expert_weight_bits"] % 64 == 0
        assert tensors[scales].data_type == onnx.TensorProto.FLOAT16


def onnxruntime_gpu(version):
    """The module. `state` steers its faults, and counts replays.

    Before 1.29 a mask makes attention fail. To play builds that lack them, it also refuses QMoE before 1.29, and
    sinks before 1.32.
    """
    release = tuple(map(int, version.split(".")[:2]))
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
            graph = onnx.load_from_string(model if isinstance(model, bytes) else Path(model).read_bytes()).graph
            nodes = graph.node
            assert not any(node.op_type == "Shape" for node in nodes), "that would belong on the CPU"
            has_mask = any(node.op_type == "GroupQueryAttention" and len(node.input) > 10 for node in nodes)
            has_sinks = any(node.op_type == "GroupQueryAttention" and len(node.input) > 11 for node in nodes)
            self._fails = (has_mask and release < (1, 29)) or (has_sinks and release < (1, 32))
            for node in (node for node in nodes if node.op_type == "QMoE"):
                if release < (1, 29):
                    raise RuntimeError("Unrecognized attribute: weights_prepacked for operator QMoE")
                _assert_fits_the_cuda_kernel(node, {tensor.name: tensor for tensor in graph.initializer})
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
