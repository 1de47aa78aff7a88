"""Joules per token, from fake sensors."""

import json
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest
from typer.testing import CliRunner

from edgekit import energy_meter
from edgekit.cli import app
from edgekit.profiles import energy
from edgekit.profiles.energy import Sensor, board_sensor, gpu_sensor
from support.machines import fake_root

CHIP = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon3"


def rails(folder, milliamps):
    files = {f"{CHIP}/in7_label": "sum of shunt voltages", f"{CHIP}/in7_input": "900"}
    for channel, (label, current) in enumerate(milliamps.items(), 1):
        values = {f"in{channel}_label": label, f"in{channel}_input": "5000", f"curr{channel}_input": str(current)}
        files |= {f"{CHIP}/{name}": f"{value}\n" for name, value in values.items()}
    return fake_root(folder, files)


@pytest.mark.parametrize(
    ("milliamps", "watts"),
    [
        ({"VDD_IN": 1400, "VDD_CPU_GPU_CV": 500, "VDD_SOC": 300}, 7.0),
        ({"VDD_GPU_SOC": 2000, "VDD_CPU_CV": 400, "VIN_SYS_5V0": 600, "VDDQ_VDD2_1V8AO": 100, "NC": 9}, 15.0),
        ({"VDD_IN": "unreadable"}, None),
        ({}, None),
    ],
)
def test_no_rail_is_counted_twice(tmp_path, milliamps, watts):
    sensor = board_sensor(rails(tmp_path, milliamps))
    assert (sensor and sensor.watts()) == watts


@pytest.mark.parametrize(
    ("label", "microwatts", "name", "watts"),
    [
        ("VIN", "16670000", "INA238 VIN", 16.67),
        ("VIN", "", "INA3221 VDD_GPU + VDD_CPU_SOC_MSS + VIN_SYS_5V0", 10.0),
        ("CAMERA", "900000", "INA3221 VDD_GPU + VDD_CPU_SOC_MSS + VIN_SYS_5V0", 10.0),
    ],
)
def test_thor_s_input_is_read_alone_where_it_can_be(tmp_path, label, microwatts, name, watts):
    chip = "sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5"
    fake_root(tmp_path, {f"{chip}/label": f"{label}\n", f"{chip}/power1_input": f"{microwatts}\n"})
    sensor = board_sensor(rails(tmp_path, {"VDD_GPU": 200, "VDD_CPU_SOC_MSS": 800, "VIN_SYS_5V0": 1000}))
    assert (sensor.name, sensor.watts()) == (name, watts)


def test_a_running_total_is_preferred_and_a_silent_sensor_gives_nothing(monkeypatch):
    clock, found = [0.0], []
    monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    sensors = [Sensor("", lambda: 5.0, lambda: 100 * clock[0]), Sensor("", lambda: 5.0, lambda: 3.0)]
    for sensor in (*sensors, Sensor("", lambda: None)):
        with sensor.watch() as reading:
            clock[0] += 2
        found.append(reading.watts)
    assert found == [100, 5.0, None]


def test_nvml_reads_the_card_that_cuda_uses(monkeypatch):
    def unsupported(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByPciBusId": {"0000:02:00.0": "second"}.get,
        "nvmlDeviceGetPowerUsage": {"second": 120_000}.get,
        "nvmlDeviceGetTotalEnergyConsumption": unsupported,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    with gpu_sensor(lambda: "0000:02:00.0") as sensor:
        assert (sensor.watts(), sensor.joules()) == (120, None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", unsupported)
    with gpu_sensor(lambda: "0000:02:00.0") as sensor:
        assert sensor is None


def test_run_and_bench_report_energy_only_with_a_sensor(bundles, tmp_path, monkeypatch):
    def command(name, *more):
        arguments = [name, str(bundles("llama3")), "--max-tokens=20", *more]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    monkeypatch.setattr(energy_meter, "board_sensor", partial(board_sensor, tmp_path))
    (tmp_path / "prompts").write_text('{"turns": ["Hi"]}')
    bench = partial(command, "bench", f"--prompts={tmp_path / 'prompts'}", "--runs=1")
    assert "joules" not in (command("run", "Hi", "--json") + bench("--json") + bench()).lower()

    rails(tmp_path, {"VDD_IN": 1400})
    answer, report = json.loads(command("run", "Hi", "--json")), json.loads(bench("--json"))["overall"]
    assert answer["energy"]["joules_per_token"] == pytest.approx(7 / answer["stats"]["tokens_per_second"])
    for figures in (report["plain"], report["speculative"]):
        assert figures["joules_per_token"] == pytest.approx(7 / figures["tokens_per_second"])
    assert "Joules a token, by INA3221 VDD_IN" in bench()
    assert "energy" not in json.loads(command("run", "Hi", "--json", "--max-tokens=1"))
