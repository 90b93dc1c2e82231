"""Reading the data flow between layers from a graph of tensors."""

from layerboard.model import flow


class Graph(flow.TensorGraph):
    """A node is the name of an operation and a number."""

    def __init__(self, parents):
        super().__init__()
        self._parents, self.questions = parents, 0

    def parents(self, node):
        self.questions += 1
        return self._parents.get(node, ())

    def operation(self, node):
        return node[0]


def running_sum(length):
    """`total = total + relu(layer(total))`, over and over."""
    parents, visits = {}, []
    for at in range(length):
        visits.append(flow.Visit("layer", [("add", at)], [("dense", at)], None))
        parents["relu", at] = [("dense", at)]
        parents["add", at + 1] = [("add", at), ("relu", at)]
    graph = Graph(parents)
    return flow.observed(visits, {("add", 0): "input"}, graph), graph.questions


def test_a_short_running_sum_has_all_its_sources():
    found, _ = running_sum(3)
    assert [call.inputs for call in found.calls] == [("input",), ("input", 0), ("input", 0, 1)]
    assert found.followed_by == {"layer": "relu"}


def test_a_long_running_sum_keeps_the_nearest_sources_for_linear_work():
    found, questions = running_sum(3000)
    assert found.calls[-1].inputs == tuple(range(2999 - flow.MOST_SOURCES, 2999))
    assert questions <= 3 * 3000


def test_a_layer_keeps_every_output_that_it_is_given_directly():
    outputs = [("dense", at) for at in range(100)]
    visits = [flow.Visit("branch", [], [each], None) for each in outputs]
    found = flow.observed([*visits, flow.Visit("join", outputs, [], None)], {}, Graph({}))
    assert found.calls[-1].inputs == tuple(range(100))


def test_a_long_chain_of_plain_operations_is_followed_to_its_start():
    graph = Graph({("add", at + 1): [("add", at)] * 2 for at in range(5000)})
    visits = [flow.Visit("a", [], [("add", 0)], None), flow.Visit("b", [("add", 5000)], [], None)]
    assert flow.observed(visits, {}, graph).calls[1].inputs == (0,)
