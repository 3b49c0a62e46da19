-- The table that Debezium's outbox event router expects, and one event.
CREATE TABLE public.outbox (
    id            uuid PRIMARY KEY,
    aggregatetype varchar(255) NOT NULL,
    aggregateid   varchar(255) NOT NULL,
    type          varchar(255) NOT NULL,
    payload       jsonb
);

INSERT INTO public.outbox
VALUES ('0b6f3c52-7d1e-4a89-b3c4-5e2f9a1d8c70', 'order', '7', 'OrderPlaced', '{"id": 7, "total": 12.50}');
