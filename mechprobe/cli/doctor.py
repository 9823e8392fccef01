"""`mechprobe doctor`: check a model's hooks against Hugging Face, on this machine."""

from dataclasses import dataclass

from mechprobe.models import DEFAULT_MODEL


@dataclass(frozen=True)
class Doctor:
    """Check a model's three sites and logits against Hugging Face's. Exits 1 if they differ.

    In half precision, it also checks the sites against float32.
    """

    model: str = DEFAULT_MODEL  # A Hugging Face id or a local folder.
    device: str | None = None  # cpu, cuda or cuda:N. The default is a CUDA GPU where there is one.
    dtype: str | None = None  # float32, bfloat16 or float16. The default goes by the model's size.
    gpus: int = 1  # Spread the layers over this many GPUs.
    revision: str | None = None  # A branch, tag or commit on the hub.

    def run(self) -> int:
        import torch

        from mechprobe.models.checks.precision import LARGE_COST, rounding_costs
        from mechprobe.models.checks.reference import observe
        from mechprobe.models.checks.trial import disagreement, tolerance
        from mechprobe.models.devices import HALF, describe_device, dtype_name
        from mechprobe.models.loading.load import load_checkpoint, open_checkpoint
        from mechprobe.results.schema import versions

        print(", ".join(f"{name} {version}" for name, version in versions().items()), flush=True)
        checkpoint = open_checkpoint(self.model, self.device, self.dtype, self.gpus, self.revision)
        loaded = load_checkpoint(checkpoint)
        used = loaded.cfg.dtype
        print(f"model: {loaded.name}, revision {loaded.revision}")
        print(f"device: {describe_device(loaded.device)}, {dtype_name(used)}")
        expected = observe(checkpoint.load_reference(used), loaded.tokenizer, loaded.cfg)
        title = "Largest difference from Hugging Face, as a share of the largest value"
        if not _within(title, disagreement(loaded, expected), tolerance(used)):
            print("Don't publish numbers from this set-up. Try --device cpu and --dtype float32.")
            return 1
        if used in HALF:
            # Weights as they are stored, since converting them to `used` is part of the cost.
            if (stored := checkpoint.files.config.dtype or torch.float32) != used:
                expected = observe(checkpoint.load_reference(stored), loaded.tokenizer, loaded.cfg)
            costs: dict[str, float] = {}
            for (site, _), cost in rounding_costs(loaded, expected.tokens, expected.sites).items():
                costs[site] = max(cost, costs.get(site, 0))
            title = "Difference from float32, for the median token in the worst layer"
            if not _within(title, costs, LARGE_COST):
                print(f"{dtype_name(used)} changes this model's activations. Use --dtype float32.")
                return 1
        return 0


def _within(title: str, errors: dict[str, float], allowed: float) -> bool:
    print(f"{title} (limit {allowed}):")
    for part, error in errors.items():
        print(f"  {part:<10}  {error:.1e}  {'ok' if error <= allowed else 'DIFFERS'}")
    return all(error <= allowed for error in errors.values())
