"""Asks for a quote and prints the reply: python ask.py amqp://guest:guest@localhost/ 1200"""

import json
import sys
from uuid import uuid4

import pika

url, grams = sys.argv[1:]
correlation_id = str(uuid4())

with pika.BlockingConnection(pika.URLParameters(url)) as connection:
    channel = connection.channel()
    channel.queue_declare("quote-requests", durable=True)
    replies = channel.queue_declare("", exclusive=True).method.queue
    request = pika.BasicProperties(reply_to=replies, correlation_id=correlation_id, delivery_mode=2)
    channel.basic_publish("", "quote-requests", json.dumps({"grams": int(grams)}), request)
    for _, reply, body in channel.consume(replies, auto_ack=True, inactivity_timeout=60):
        if reply is None:
            sys.exit("No reply within a minute. Is `relay run` running?")
        if reply.correlation_id == correlation_id:
            print(body.decode())
            break
