import tf_keras

from tests.keras.between_samples import OnTensorFlow


class TestBetweenSamples(OnTensorFlow):
    keras = tf_keras
