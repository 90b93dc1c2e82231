import tf_keras

from tests.keras.between_samples import BetweenSamples


class TestBetweenSamples(BetweenSamples):
    keras = tf_keras
