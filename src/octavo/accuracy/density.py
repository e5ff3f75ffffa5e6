"""Noting how many of a layer's inputs are 0, so that an engine can choose to skip them."""

from octavo.accuracy.survey import Survey


def note_densities(survey: Survey) -> None:
    for site in survey.sites:
        for layer in () if site.is_dynamic else site.layers:
            if layer.precision == "int8" and not (params := layer.input_qparams()).zero_point:
                counted = site.seen.rows > float(params.scale) / 2
                layer.node.meta["density"] = round(
                    float(site.seen.weights @ counted.float().mean(1)), 2
                )
