import tf_keras

from tests.keras import stock


class TestStock(stock.Stock, stock.TensorFlowSummaries):
    keras = tf_keras
