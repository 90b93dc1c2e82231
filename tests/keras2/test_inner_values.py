from types import SimpleNamespace

import tensorflow as tf
import tf_keras

import layerboard
from tests.keras import inner_values
from tests.keras.harness import board, fit
from tests.keras.inner_values import X, Y
from tests.support.checks import assert_logged
from tests.support.problem import BATCH


class TestInnerValues(inner_values.InnerValues):
    keras = tf_keras
    ops = SimpleNamespace(
        argmax=lambda *args: tf.argmax(*args),
        convert_to_tensor=tf.convert_to_tensor,
        einsum=tf.einsum,
        one_hot=tf.one_hot,
        softmax=lambda scores: tf.nn.softmax(scores),
        sum=tf.reduce_sum,
        top_k=lambda *args: tf.math.top_k(*args),
    )

    def test_the_slots_of_a_legacy_optimizer(self):
        model = self.chain(False, tf_keras.optimizers.legacy.Adam())
        fit(model, X[:BATCH], Y[:BATCH], [board(kinds="all")])
        moment = model.optimizer.get_slot(model.layers[2].bias, "v")
        assert_logged(layerboard.read("run"), "last/biases/v", 0, moment.numpy())
