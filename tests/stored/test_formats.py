"""What an earlier release stored must open whole. Add a sample for each new format; never change one."""

import base64
import pickle
import zlib

import numpy as np

# Version 0.1.0's pickle of a Tensor, a PreparedConv2d, a network of every layer, its state dict, and the
# result of taking the first through the next two. It is compressed, and written in base 85.
VERSION_1 = """
c-p;Ie{37o9k(4jw(BG;EiLM_l5MJrn?mR{X<Df7y_JX>cB$!_l#Nc{U3@Qo7yItq`;jJL2m%YUtH-2{YZ*u^6%~c<2P;$AplQqo8ZauM?LV
|h6jZb_v>!qm+r&E9d*>hLgg9}S;PS)gd-whEKHtyx^L_XDkIb}toGVH~!=hoTny%QSc@U|FrrQtN8z=3%>?jF{x-O2}WQ}Smx$&-KO4Cu7V
r5OaywH-=QA$${Q@2tkwIc!NO`8N&sr1T&w&0nv`@BQ;ckR7)RPaUxpWqb&Lcp|fm;@wqJcpR2Z@9-U<V!C#5pT>+Bobf!h+fV=!DHG(g}zs
;pCsVXQ|)kY;&(uK;sO5YLtEhUz3+hIuWyGt&fN}Qo*9RKTm4O_{sqP&w>%3@zIi=-`uS_YlS2V`-{Cv>x6k#1z|2Fjm#!7yef<dh{r9K9*`
o@a9PELIWFLR@@hI53wgc|`%_?}!BL+AT)!_N7*TEefVfc0b6)^ti>*3B{PJ_oToC7z#bt@200wBF`0Co@XFthGIKs=8@(~f(=rJpJMA2V-&
UmTwXhx@j`Q~1{)`0h3k+4O4cnllC7rrRN{Iyzv<Ix>=JU6ky+HH1B+ZI6y}qK>3KO&#4Lxy5Kch~zY;sD*HZVTxO;h<fQylh8!hRu}r#_og
y%>h)fjJAF6&AhZ_T%ijTsv;pinvJUP$@?XCFirb(Q-#;XahMgeIw0^RLY{5%{IZ={iHO=lrlAIMySyS1U=CrO^IfLDX#cW#BWfN1%_(jXqC
=XItR8^Esies|#&I&PQ%A+M~;@45uvPqkY()7tFN*Y;>7CjEXGx1jZsmt%QhDfBs!Y-8>tQercAeGWA>+avX*~T1co)1ezR+HuEPUIHNGHV|
ANF;-FmYN|?&@ED!?ziz(3^Mw;vHTeoJc5UQb}|QL2$G6MF(H8oq-%zaJFu@55eF8ifUmX!H?0!_eEY?fAe|sQ-|>E|b9~S2Deh(dw9+|y;<
+g>*7rlOe*N_9;~U~2_}ZhfhhMvn@44|XIFR{%k^3ttzW?I!V!k~ESe5YS880?05?%03IblO17kF^X55Dc1k&vm2vdZdNpx?Y4LojlKXr^$2
Vm*gl;_$GnB0In6MysJbo_iqsTV{ry^5tgOLIoo^j6~C-eZb1qgec46;O&1ulfQu9BOygoC=)D&(&f2_+4TrnMR%3TBy~$=TT2?IXc~5&v{W
7_NL1}c(g7WJ^6%U&#7gNfh$0mqqoUrBi)Vj348v_{=(<?Nb~MB=rj6}niloI{ZNw{yPu}i|A6~PN^o6{0uw#)fw^Y`_NJ`dboyUVtvA3{dx
7|#|SyWSKUcK@D0`5rQ4GEkPd^lUh8!J_qv0A`d0*@u|WTNb{o4E|fnG!I6E_+t6J-Z6w6t$)YYXj{6j2Tu=y@#b9+Ltp#C6`5R=Khi__(_Y
A60;~dOofY%zy$G^+CQiwD#nIslU6Y+r&TrsRirc7T*GFclCw-IXmf1KA-6hc^&>Gez8CfHbFtrCRX!4w)m&CgA-hmE>UE5Ei(`8<En8bKo@
$JbNf-WAMXpFVh2(5Wrz-Z_9Q&Q4>5to&r0y#GN>%P&D3JD)W~pXUR#RC^LdhJPLuFUnnXC4ll9*$n{c)EhLZy~&zpSjK^h&1JG1K5KIzCLK
x&~p&McqtFvf|7dq)N`cL-UfQk1MHszszu-tMaZ&gi0#!K4@B;Q%yqXeup04x*`5ku<6lnfG59v{_H<G1kl=jsCe|)tNhQeoGiY0=@{60<z2
DcIuFjiG0|D{9Nq=K<o)pMGd;WbiEU36&+PvZ|H0s6{K;ES@*__i0~b#;f!*f0*-OdZ*&naH46NTaU2Kr8O(nLrG*7<AZ~DT&_=iq^tvHXdK
5m{`bG6;OL=#o~SDI)UjpUlTmus4#P}fn5Jk}cVoBwD!_Pu|4XO67AdZsF6c&riAm$WSW!;TE(Mr!mHPcEvhg@u$8Kaj70?5Lzaeq&94l8Bh
g>DrjAh$dA4zpBx>Sb4uBf&Jn*(&tEE4Jzbw>>xwcVuC8OfyEp<c1+o1CCVZ;%MQv0N;WobKealRcjKs{e?YEPr!$4hsv}^*y}JkI?KCkGrI
4}+Bc1f-|Jy^N63tOQ|6HYXb8&PnI3TALO|CWqT{PIDqg0`rC3a*q$LFj%_N=I(&0X~m(4XG%jWloWa*o-J9otBVtDEM6qmeXoOZl&@K565+
<{pz8IvkN!*UUK?HFO>#tGTWP4?|10DG7Bi7l-a;;SlEP^Wig|7bM8l<w(6jLGxdPDD_&7M&g!=G+!^sW!#dKsi*CfZA<Z{p0<-U+$SebnCt
#T;B+q=oG`a_`H`&K?I`_?!*?%Eevx{L!#7JVt2d~${HG7UvhXr8?XLd;6nlF2
"""


def test_version_1():
    x, conv, network, state, expected = pickle.loads(
        zlib.decompress(base64.b85decode("".join(VERSION_1.split())))
    )
    np.testing.assert_allclose(network(conv(x)).numpy(), expected, 1e-4)
    assert x.requires_grad and list(network.state_dict()) == list(state)
    assert network.load_state_dict(state) == ([], [])
