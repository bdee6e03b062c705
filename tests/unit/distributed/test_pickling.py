import pickle

import numpy as np
from ray import cloudpickle

from nemo_rl.distributed.pickling import pickled


def test_it_arrives_as_its_contents_with_each_array_sent_once_and_outside_the_pickle():
    prompt, buffers = np.arange(10_000, dtype=np.int32), []
    contents = [(prompt, np.full(3, n)) for n in range(4)]
    data = cloudpickle.dumps(pickled(contents), 5, buffers.append)
    arrived = pickle.loads(data, buffers=[bytes(own) for own in buffers])
    np.testing.assert_equal(arrived, contents)
    assert len(data) < prompt.nbytes and len(buffers) == 5
    assert arrived[0][0] is arrived[3][0]  # the embedded engine knows a group by this
