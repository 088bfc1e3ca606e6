<?xml version="1.0" encoding="UTF-8"?>
<OpenSearchDescription xmlns="http://a9.com/-/spec/opensearch/1.1/">
  <ShortName>searchengine</ShortName>
  <Description>Search the pages crawled at {{ origin }}</Description>
  <InputEncoding>UTF-8</InputEncoding>
  <Url type="text/html" method="get" template="{{ origin }}/?q={searchTerms}"/>
  <Url type="application/x-suggestions+json" method="get" template="{{ origin }}/api/suggest?q={searchTerms}"/>
  <Url type="application/opensearchdescription+xml" rel="self" template="{{ origin }}/opensearch.xml"/>
</OpenSearchDescription>
