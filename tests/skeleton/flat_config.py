"""A multimodal base whose config has its text fields at the top, as transformers 4 wrote them."""

from tests.skeleton.bench import Bench, edit_json, qwen2_vl


def resized_from_flat_base(tmp_path):
    """The bench, and the model that was trained on it with 80 tokens."""
    bench = Bench(tmp_path).publish(model := qwen2_vl())
    text = {key: value for key, value in model.config.text_config.to_dict().items() if key != "model_type"}
    edit_json(bench.base / "config.json", without=("text_config",), **text | {"architectures": [type(model).__name__]})
    live = bench.train()
    live.resize_token_embeddings(80, mean_resizing=False)
    return bench, live
