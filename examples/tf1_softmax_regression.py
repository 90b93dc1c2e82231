"""Softmax regression on digits, from hand-written variables, with your own `FileWriter`."""

import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits

from layerboard.tf1 import summarize_layers

images, digits = load_digits(return_X_y=True)
images /= 16

with tf.Graph().as_default():
    with tf.name_scope("input"):
        x = tf.placeholder(tf.float32, [None, 64])
        y = tf.placeholder(tf.int64, [None])
    with tf.name_scope("linear"):
        logits = tf.matmul(x, tf.Variable(tf.zeros([64, 10]))) + tf.Variable(tf.zeros([10]))
    with tf.name_scope("cross_entropy"):
        cost = tf.losses.sparse_softmax_cross_entropy(y, logits)
    with tf.name_scope("accuracy"):
        accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), y), tf.float32))
    with tf.name_scope("train"):
        train_op = tf.train.GradientDescentOptimizer(0.5).minimize(cost)

    tf.summary.scalar("cost", cost)
    summarize_layers(cost)  # adds linear/weights, linear/biases, linear/activations ...
    merged = tf.summary.merge_all()

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        writer = tf.summary.FileWriter("logs/softmax_regression", session.graph)
        for step in range(200):
            batch = slice(step % 15 * 100, step % 15 * 100 + 100)
            feed = {x: images[batch], y: digits[batch]}
            if step % 20 == 0:
                writer.add_summary(session.run([merged, train_op], feed)[0], step)
            else:
                session.run(train_op, feed)
        writer.close()
        print(f"accuracy {session.run(accuracy, {x: images[1500:], y: digits[1500:]}):.2f}")
