-- A Django task is a call with its arguments. A route for everything must neither send it outside, nor use
-- it up before its own route exists.
INSERT INTO {schema}.reserved_prefix VALUES ('django.tasks.');
