"""Rotating a Linear's input and its weight alike, so that no value stands out from the rest.

A row's step follows its largest value. Smoothing evens out the channels that are always large, but
not those that are large in one token, as after a GELU. A rotation spreads each of them over its
block, which divides it by up to 4 against the others. The weights' peaks shrink in the same way.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule

from octavo.accuracy.balance import weight_noise
from octavo.accuracy.ranges import site_noise
from octavo.accuracy.smoothing import WORTH_NODES, changeable_sites
from octavo.accuracy.survey import Survey
from octavo.config.built_in import BUILT_IN
from octavo.graph import nodes
from octavo.graph.rotation import BLOCK, insert_rotation, unrotated

_LEAST_GAIN = 1.15


def rotate(module: GraphModule, survey: Survey) -> float:
    """Returns the noise that is saved. Only Octavo's engines are known to do it cheaply."""
    saved = 0.0
    for sites in changeable_sites(survey) if module.meta["backend"] in BUILT_IN else ():
        if not all(site.is_dynamic and len(site.seen.sensitivity) % BLOCK == 0 for site in sites):
            continue
        products = [product for site in sites for product in survey.readers(site)]
        seen = [site.seen.rotated() for site in sites]
        noises: Tensor = sum(
            (weight_noise(x, [x.layer.weight, unrotated(x.layer.weight)]) for x in products),
            torch.tensor([sum(map(site_noise, sites)), sum(map(site_noise, sites, seen))]),
        )
        before, after = noises.tolist()
        if after * _LEAST_GAIN < before and before - after > WORTH_NODES * len(sites):
            saved += before - after
            for site, rows in zip(sites, seen, strict=True):
                site.seen = rows
                site.node.update_arg(0, insert_rotation(module, nodes.source(site.node), site.node))
            for product in products:
                product.rotate_inputs()
    return saved
