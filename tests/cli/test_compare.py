def test_compare_quantizes_and_shows_each_layer(run):
    status, out, _ = run("compare my_models:dense --data rows.npz")
    assert status == 0
    rows = [line.split() for line in out.splitlines() if "Linear" in line]
    assert sorted(row[0] for row in rows) == ["0", "2"]
    assert all(float(row[3]) > 25 and float(row[4]) > 25 for row in rows)


def test_compare_takes_a_saved_model(run, refusal):
    run("quantize my_models:dense --calibration rows.npz -o dense.safetensors")
    status, out, _ = run("compare my_models:dense dense.safetensors --data rows.npz")
    assert status == 0
    assert float(out.splitlines()[1].split()[1]) > 25
    both = "compare my_models:dense dense.safetensors --data rows.npz --calibration rows.npz"
    assert "quantized already" in refusal(both)
