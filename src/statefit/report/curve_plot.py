"""The static nonlinearities of a block-structured black box."""

from typing import Any

from statefit.errors import ModelError
from statefit.fitting.fit import Fit
from statefit.fitting.nonlinear.nonlinear_fit import NonlinearFit
from statefit.report.canvas import BLUE, Canvas, heading, plain_numbers, xlabel


def curves(fit: Fit, *, channels: Any = None, figure: Any = None) -> Any:
    """The static curves of a Hammerstein, Wiener or Wiener-Hammerstein fit."""
    canvas = Canvas(figure, "Static nonlinearity")
    if not isinstance(fit, NonlinearFit) or not fit.curves:
        raise ModelError(
            'there are no static curves: they come from identify with nonlinear="hammerstein",'
            ' "wiener" or "wiener-hammerstein", where that does better than the linear model'
        )
    shown = canvas.choose([curve.name for curve in fit.curves], channels, "channels")
    axes = canvas.panels(len(shown), 2, 2.6)
    for ax, curve in zip(axes, (fit.curves[k] for k in shown), strict=True):
        ax.plot(curve.argument, curve.value, color=BLUE, lw=1.4)
        plain_numbers(ax)
        heading(ax, curve.name, ", after the curve")
    xlabel(axes, "Before the curve")
    return canvas.finish()
