-- Which topics each route takes.

-- Shell-style patterns become LIKE patterns, which need no compiling, unless they hold a [set].
CREATE OR REPLACE FUNCTION {schema}.as_likes(patterns text[]) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(
        SELECT DISTINCT translate(regexp_replace(pattern, '[\\%_]', '\\\&', 'g'), '*?', '%_')
        FROM unnest(patterns) pattern WHERE pattern !~ '\[.+\]' ORDER BY 1)
$$;

CREATE OR REPLACE FUNCTION {schema}.as_regexes(patterns text[]) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(
        SELECT DISTINCT '^' || (
            SELECT string_agg(CASE
                WHEN part[1] = '*' THEN '.*'
                WHEN part[1] = '?' THEN '.'
                WHEN part[1] ~ '^\[!..' THEN '[^' || regexp_replace(substr(part[1], 3, length(part[1]) - 3), '[][\\^]', '\\\&', 'g') || ']'
                WHEN part[1] ~ '^\[..' THEN '[' || regexp_replace(substr(part[1], 2, length(part[1]) - 2), '[][\\^]', '\\\&', 'g') || ']'
                ELSE regexp_replace(part[1], '[][\\^$.|+(){}]', '\\\&')
            END, '' ORDER BY n)
            FROM regexp_matches(pattern, '\[(?:!.|[^!])[^]]*\]|.', 'g') WITH ORDINALITY parts(part, n)
        ) || '$'
        FROM unnest(patterns) pattern WHERE pattern ~ '\[.+\]' ORDER BY 1)
$$;

CREATE OR REPLACE FUNCTION {schema}.matches(topic text, likes text[], regexes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN topic LIKE ANY(likes) OR topic ~ ANY(regexes);

-- False if the topic has a reserved prefix, and no pattern that matches it spells that out.
CREATE OR REPLACE FUNCTION {schema}.may_take(topic text, likes text[], regexes text[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM {schema}.reserved_prefix WHERE topic ^@ prefix AND NOT {schema}.matches(topic,
            ARRAY(SELECT pattern FROM unnest(likes) pattern WHERE replace(pattern, '\', '') ^@ prefix),
            ARRAY(SELECT pattern FROM unnest(regexes) pattern WHERE replace(pattern, '\', '') ^@ ('^' || prefix))));
END $$;

CREATE OR REPLACE FUNCTION {schema}.takes(topic text, likes text[], regexes text[]) RETURNS boolean
LANGUAGE sql STABLE RETURN {schema}.matches(topic, likes, regexes) AND {schema}.may_take(topic, likes, regexes);
