import keras

from tests.keras.between_samples import BetweenSamples, OnTensorFlow


class TestBetweenSamples(
    OnTensorFlow if keras.backend.backend() == "tensorflow" else BetweenSamples
):
    keras = keras
