"""Control variates and 95% intervals, as pure functions of arrays."""

from dataclasses import dataclass

import numpy as np

#: With fewer episodes, fitted coefficients add more variance than they remove
MIN_FOR_CONTROLS = 10


def quantile(dof: float) -> float:
    """Of Student's t, for a two-sided 95% interval."""
    from scipy.special import stdtrit

    return float(stdtrit(dof, 0.975))


def control_coefficients(returns: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """
    For each episode, the regression of the returns on the controls over all the other episodes, (n, k).

    Leaving the episode out keeps ``returns - coefficients · controls`` unbiased, and its spread honest. Each coefficient
    is shrunk by its own uncertainty, so that a control with nothing to offer costs next to nothing.

    :param controls: (n, k) terms whose true mean is zero
    """
    n, k = controls.shape
    if n < MIN_FOR_CONTROLS or np.ptp(returns) == 0:
        return np.zeros((n, k))
    spread = np.where(controls.std(0) > 1e-6 * returns.std(), controls.std(0), np.inf)
    z = np.column_stack([(controls - controls.mean(0)) / spread, (returns - returns.mean()) / returns.std()])
    moments = z.T @ z - z[:, :, None] * z[:, None, :] * n / (n - 1)  # centred sums of products, without each row
    inverse = np.linalg.inv(moments[:, :k, :k] + 1e-3 * np.eye(k))
    slopes = np.einsum("nij,nj->ni", inverse, moments[:, :k, k])
    noise = np.maximum(moments[:, k, k] - np.sum(slopes * moments[:, :k, k], axis=1), 0) / (n - 2 - k)
    doubt = noise[:, None] * np.einsum("nii->ni", inverse)
    return slopes * np.clip(1 - doubt / np.maximum(slopes**2, 1e-30), 0, 1) * returns.std() / spread


@dataclass(frozen=True)
class Estimate:
    """
    A value and all that is known of its error.

    :param samples: One number for each episode. Their mean is the value, and their spread gives its standard error.
    :param other_variance: Of errors that are independent of the episodes
    :param bias: An allowance for bias, added to each side of the interval
    """

    samples: np.ndarray
    other_variance: float = 0.0
    bias: float = 0.0

    @property
    def value(self) -> float:
        return float(self.samples.mean())

    @property
    def standard_error(self) -> float:
        return float(np.sqrt(self.samples.var(ddof=1) / len(self.samples) + self.other_variance))

    def margins(self) -> np.ndarray:
        """
        How far the interval reaches below and above the value, before the allowance for bias.

        Returns are often skewed, by a rare failure or a rare success. The side of the long tail is then widened by the
        first term of the Cornish-Fisher expansion of the t statistic. The other side is left as it is.
        """
        n, error, centred = len(self.samples), self.standard_error, self.samples - self.value
        if error == 0:
            return np.zeros(2)
        t, skew = quantile(n - 1), np.sum((centred / (n * error)) ** 3)
        shift = skew * (2 * 1.96**2 + 1) / 6
        return error * (t + np.maximum([-shift, shift], 0))

    def interval(self) -> tuple[float, float]:
        below, above = self.margins() + self.bias
        return self.value - float(below), self.value + float(above)


def difference_interval(first: Estimate, second: Estimate, paired: bool) -> tuple[float, float]:
    """For ``first - second``. Samples are paired if both come from the same logged episodes."""
    bias = first.bias + second.bias
    if paired:
        return Estimate(first.samples - second.samples, first.other_variance + second.other_variance, bias).interval()
    below, above = np.hypot(first.margins(), second.margins()[::-1]) + bias
    return first.value - second.value - float(below), first.value - second.value + float(above)
