"""One ranking of all the paths serves every size of circuit."""

from bisect import bisect_right

import numpy as np

from lnf_lens.circuits.graph import Graph, Paths


def best_paths(graph: Graph, ranking: Paths, size: int) -> Paths:
    """Up to `size` paths with no dead end, as early in the ranking as can be."""

    def live_count(count: int) -> int:
        return len(graph.without_dead_ends(ranking[:count]))

    # The count of live paths never falls as more are added, so we can double and then bisect.
    enough = min(size, len(ranking))
    while enough < len(ranking) and live_count(enough) <= size:
        enough = min(2 * enough, len(ranking))
    count = bisect_right(range(enough + 1), size, key=live_count) - 1
    kept = graph.without_dead_ends(ranking[:count])
    if len(kept) < size:
        # The next path would bring too many others to life. Later ones between live parts bring only themselves.
        others = ranking[~np.isin(ranking, kept)]
        kept = np.concatenate([kept, others[graph.open_ends(kept, others)][: size - len(kept)]])
    return kept
