from collections import OrderedDict

import pytest

from tests.nn.pairs import assert_same_error, assert_same_story

SEQUENCE_EDITS = """c = c[1:]; c = c[::-2]; c = c[-1]; c[-2] = Tanh(); del c[1]; del c[:2]; c.append(Tanh())
c = c.pop(1); c.pop(0)
c.insert(1, Tanh()); c.insert(4, Tanh()); c.extend(c[:2]); c += c[:1]; c = c + c; c = len(c), len(list(c))"""
MAPPING_EDITS = """pass; c['c'] = new(); c['a'] = new(); del c['b']; c.pop('a'); c.clear()
c.update({'z': new(), 'y': new()}); c.update([('z', new()), ('y', new())])
c = list(c), list(c.keys()), len([*c.values()]), 'a' in c, 'x' in c, len(c)"""
LAYERS = "Linear(1, 2), ReLU(), ReLU(), Sequential(PReLU())"
STARTS = {
    f"c = Sequential({LAYERS})": SEQUENCE_EDITS + "; c = c * 2; c = 2 * c; c *= 2; c.insert(-1, Tanh())",
    f"c = ModuleList([{LAYERS}])": SEQUENCE_EDITS + "; c = ModuleList(); c = ModuleList([c, c])",
    "c = Sequential(OrderedDict(a=ReLU(), b=Tanh()))": "c = c[1:]; c = c.b; c[0] = Tanh(); c = c(t([-1.0, 0.0]))",
    "new = PReLU; c = ModuleDict({'b': new(), 'a': new()})": MAPPING_EDITS,
    "new = lambda: t([1.0]); c = ParameterDict({'b': new(), 'a': new()})": MAPPING_EDITS
    + "; c = c.copy(); c = c.popitem()[0], c.get('x', 3); c.setdefault('x', 3); c = c | c.fromkeys('q', new())",
    "c = ParameterList([t([1.0]), Parameter(t([[2.0]])), 'text'])": "pass; c = c[:2]; c = c[-3]; c[2] = t([3.0]); "
    "c += [t([4.0])]; c.append(None); c = len(c), list(c)",
}


def run(library, *lines):
    scope = {**vars(library.nn), "t": library.tensor, "OrderedDict": OrderedDict}
    exec("\n".join(lines), scope)
    result = scope["c"]
    keys = list(result.state_dict()) if isinstance(result, library.nn.Module) else None
    return repr(result).replace(library.__name__, "library"), keys


@pytest.mark.parametrize(
    "start, edit", [(start, edit) for start, edits in STARTS.items() for edit in edits.replace("\n", "; ").split("; ")]
)
def test_edits_match_pytorch(start, edit):
    assert_same_story(lambda library: run(library, start, edit))


@pytest.mark.parametrize(
    "mistake",
    """Sequential(ReLU())[1] Sequential(3) Sequential([ReLU()]) Sequential()+[] Sequential()*0
    Sequential().insert(2,ReLU())
    ModuleList([3]) ModuleList(ReLU()) ModuleList()[0] ModuleList()() ModuleDict()['a'] ModuleDict({'a.b':ReLU()})
    ModuleDict([(1,2,3)]) ParameterList(t([1.0])) ParameterList()[0] ParameterDict({1:t([1.0])})""".split(),
)
def test_mistakes_raise_as_in_pytorch(mistake):
    assert_same_error(lambda library: run(library, "c = " + mistake))
