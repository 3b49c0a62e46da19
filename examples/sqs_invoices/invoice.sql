CREATE TABLE invoice (number integer PRIMARY KEY, customer text NOT NULL, total numeric NOT NULL);
