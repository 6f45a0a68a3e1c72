//! GPU readings, against a stand-in for NVIDIA's library.

use std::path::Path;
use std::process::Command;

use crate::history::slow_down;
use crate::support::*;

/// NVML's bit for a slowdown by the driver, for heat.
const HEAT: u64 = 0x20;

async fn with_library_from(folder: &Path, mock: &Mock) -> Dio {
    let mut command = dio();
    command.env("LD_LIBRARY_PATH", folder);
    let backend = format!("backends: [{{id: b0, url: '{}', gpus: [0, 7]}}]", mock.url());
    Dio::spawn_with(command, Some(&backend), &[]).all_up().await
}

/// A folder with the stand-in.
fn stand_in() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/nvml.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source, "-o"]).arg(folder.path().join("libnvidia-ml.so.1"));
    assert!(compiler.status().unwrap().success());
    folder
}

#[tokio::test]
async fn a_late_driver_is_found_and_a_gpu_without_memory_still_gives_its_throttles() {
    let (folder, [mock]) = (stand_in(), mocks(Config::instant()));
    let mut command = dio();
    command.env("LD_LIBRARY_PATH", folder.path());
    let config = |gpus| format!("backends: [{{id: b0, url: '{}', gpus: [{gpus}]}}]", mock.url());
    let dio = Dio::spawn_with(command, Some(&config("")), &[]);
    for (name, text) in [("no-driver", ""), ("no-memory", ""), ("dio.yaml", &config("0"))] {
        std::fs::write(dio.path(name), text).unwrap();
    }
    assert!(dio.command(&["reload"]).status.success());
    until("NVML fails", async || dio.log().contains("until NVML loads")).await;
    std::fs::remove_file(dio.path("no-driver")).unwrap();
    let throttles =
        [(0x200, "its board's limit"), (0x400, "its reliability policy"), (HEAT | 1 << 40, "heat")];
    for (bits, cause) in throttles {
        std::fs::write(dio.path("gpu"), format!("70 {bits} 0 0")).unwrap();
        until(cause, async || dio.backends().await[0]["gpus"][0]["throttled_by"] == cause).await;
    }
    let gpu = &dio.backends().await[0]["gpus"][0];
    assert_eq!((&gpu["temperature_c"], &gpu["free_mb"]), (&json!(70), &Value::Null));
}

#[tokio::test]
async fn only_others_memory_is_pressure_and_a_throttle_explains_a_slow_backend() {
    let (folder, [mock]) = (stand_in(), mocks(Config::paced(4.0)));
    let dio = with_library_from(folder.path(), &mock).await;
    let cost_at = async |temperature: u64, throttles: u64, other_mb: u64| {
        std::fs::write(dio.path("next"), format!("{temperature} {throttles} 80000 {other_mb}"))
            .unwrap();
        std::fs::rename(dio.path("next"), dio.path("gpu")).unwrap();
        until("it is read", async || {
            dio.backends().await[0]["gpus"][0]["temperature_c"] == temperature
        })
        .await;
        dio.admin("/debug/explain").await.json()["candidates"][0]["vram_cost_ms"].as_f64().unwrap()
    };
    assert_eq!(cost_at(60, 0, 0).await, 0.0);
    assert!(cost_at(91, HEAT, 1800).await > 900.0);
    slow_down(&dio, &mock).await;
    dio.until_event("GPU 0 is throttled by heat, at 91 °C; other processes have 1800 MB").await;
    assert_eq!(dio.log().matches("GPU 7 cannot be read").count(), 1);
}

#[tokio::test]
async fn without_a_driver_there_is_one_notice_and_all_else_works() {
    let (folder, [mock]) = (tempfile::tempdir().unwrap(), mocks(Config::instant()));
    // It hides a real one, if the machine has that.
    std::fs::write(folder.path().join("libnvidia-ml.so.1"), "no library").unwrap();
    let dio = with_library_from(folder.path(), &mock).await;
    let age = async || dio.admin("/debug/status").await.json()["uptime_s"].as_f64().unwrap();
    until("it has had several turns", async || dio.log().contains("NVML") && age().await > 3.0)
        .await;
    assert!(dio.chat(&chat("a")).await.answers(&chat("a")));
    assert_eq!(dio.log().matches("GPU").count(), 1, "{}", dio.log());
}
