"""How well held-out probabilities rank the examples: the AUROC and the recall of each cell."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.probes.targets import Targets
from mechprobe.stats.operating_point import OperatingPoint
from mechprobe.stats.rates import Ranking, Widening

RATES = ("auroc", "recall")


class Rates:
    """Measures `RATES` on the scored `rows`. `scorers` says which probe scored each."""

    def __init__(
        self,
        targets: Targets,
        point: OperatingPoint,
        rows: Int[Tensor, " scored"],
        scorers: Int[Tensor, " scored"],
    ) -> None:
        codes = torch.from_numpy(targets.codes)[rows]
        counts = codes.bincount(minlength=len(targets.names))
        wanted = map(targets.names.index, point.positives(targets.names))
        # A user's own test rows may lack a label.
        self.labels = [label for label in wanted if 0 < counts[label] < len(rows)]
        positives = torch.tensor(self.labels)[:, None] == codes
        self.ranking = Ranking(positives, targets.groups[rows.numpy()], scorers, point.fpr)

    def __call__(
        self, probabilities: Float[Tensor, "cell label scored"], widening: Widening = 1
    ) -> Float[Tensor, "cell rate 3"]:
        """Each rate, and the ends of its interval."""
        if not self.labels:
            return torch.full((len(probabilities), len(RATES), 3), torch.nan, dtype=torch.float64)
        scores = probabilities[:, self.labels].cpu().double()
        found = self.ranking.auroc(scores, widening), self.ranking.recall(scores, widening)
        return torch.stack(found).movedim(-1, 0)
